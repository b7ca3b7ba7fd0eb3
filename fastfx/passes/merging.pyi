"""Only for other Cython modules: see merging.pxd."""
