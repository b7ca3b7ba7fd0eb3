"""Only compiled code uses this module: see members.pxd."""
