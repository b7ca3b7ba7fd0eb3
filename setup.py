"""Compile every Cython module under fastfx/. The rest of the packaging is in pyproject.toml."""

import os
import sys
import sysconfig

from Cython.Build import cythonize
from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("fastfx needs the GIL: install it with a Python that is not a free-threaded build")

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "autotestdict": False,
    "cdivision": True,
}
FLAGS = {"win32": [], "linux": ["-O3", "-g0", "-fno-plt"]}.get(sys.platform, ["-O3", "-g0"])
JOBS = os.cpu_count() or 1

if os.environ.get("FASTFX_SANITIZE"):  # see scripts/sanitize
    DIRECTIVES |= {"nonecheck": True}
    FLAGS = ["-O1", "-g", "-fsanitize=address", "-UNDEBUG", "-DCYTHON_USE_FREELISTS=0"]

if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            [Extension("*", ["fastfx/**/*.pyx"], extra_compile_args=FLAGS)],
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            nthreads=JOBS,
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
