"""Only Cython code uses this module."""
