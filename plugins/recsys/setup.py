"""Builds the CPU kernels. They are optional: without a compiler, plain torch does their work."""

import sysconfig

from setuptools import Extension, setup

kernels = Extension(
    "shardplug_recsys._native",
    ["shardplug_recsys/csrc/module.c", "shardplug_recsys/csrc/kernels.c"],
    depends=["shardplug_recsys/csrc/kernels.h"],
    # No fused multiply-add, so that replicas on different CPUs round alike.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # free-threaded Python has no stable ABI
    setup()
else:
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
