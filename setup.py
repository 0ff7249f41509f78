"""Declares the C kernel. It is optional: where it cannot be compiled, torch does its work."""

import sys
import sysconfig

from setuptools import Extension, setup

kernel = Extension(
    "pytest_modelhealth.adapters._kernel",
    sources=["pytest_modelhealth/adapters/_kernel.c"],
    depends=[f"pytest_modelhealth/adapters/_{name}.h" for name in ("statistics", "tensors")],
    # The kernel must see NaN and Inf, whatever CFLAGS holds.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fno-fast-math"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # free-threaded builds have no stable ABI
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
