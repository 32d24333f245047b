"""Builds the CPU kernel. It is optional: without a compiler, plain torch does its work."""

import sysconfig

from setuptools import Extension, setup

kernel = Extension(
    "shardplug_quant._native",
    ["shardplug_quant/csrc/module.c", "shardplug_quant/csrc/product.c"],
    depends=["shardplug_quant/csrc/product.h", "shardplug_quant/csrc/tiles.h"],
    # Torch reports an error by a C++ exception, which has to pass through these functions.
    extra_compile_args=["-O3", "-ffp-contract=fast", "-fexceptions", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # free-threaded Python has no stable ABI
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
