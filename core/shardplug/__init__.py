"""Split PyTorch tensors and models across processes.

The public names load on first use, so that `shardplug --help` and the pytest plugin start without
torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from shardplug import _moved  # noqa: F401 (it installs an import hook)
from shardplug._tools import forward

# The names that a command may need before it imports torch.
_WITHOUT_TORCH = {
    **dict.fromkeys(("hookimpl", "require_api"), "shardplug.hookspecs"),
    **dict.fromkeys(("format_bytes", "format_ranks", "format_table"), "shardplug._text"),
    "read_commands": "shardplug._plugins.commands",
}
# The names that the bundled tools implement. The tools use only the public API, as plugins do.
_TOOLS = {
    name: f"shardplug_{tool}"
    for tool, names in {
        "compile": "compile_module",
        "creation": "empty from_local full init_from_local_shards ones rand randn zeros",
        "debug": "CollectiveCount count_collectives picture trace verify",
        "interop": "from_dtensor from_torch_sharded to_dtensor to_torch_sharded",
        "launch": "Job find_job",
        "modules": (
            "auto_plan keep_on_meta pre_load_state_dict_hook shard_module shard_parameter "
            "state_dict_hook"
        ),
        "parallel": "module_groups parallelize",
        "planner": "HollowMode TracingSharder measure_speeds",
    }.items()
    for name in names.split()
}

if TYPE_CHECKING:
    from shardplug._api import *  # noqa: F403
    from shardplug_compile import *  # noqa: F403
    from shardplug_creation import *  # noqa: F403
    from shardplug_debug import *  # noqa: F403
    from shardplug_interop import *  # noqa: F403
    from shardplug_launch import *  # noqa: F403
    from shardplug_modules import *  # noqa: F403
    from shardplug_parallel import module_groups as module_groups
    from shardplug_parallel import parallelize as parallelize
    from shardplug_planner import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from shardplug import settings` asks here before it looks for the submodule.
        if name in ("cli", "collectives", "errors", "hookspecs", "rules", "settings", "testing"):
            return import_module(f"shardplug.{name}")
        if name in _WITHOUT_TORCH:
            return getattr(import_module(_WITHOUT_TORCH[name]), name)
        if name == "__all__" or not name.startswith("_"):
            api = import_module("shardplug._api")
            core = {key: getattr(api, key) for key in api.__all__}
            globals().update(core, __all__=sorted([*core, *_TOOLS]))
            if name in _TOOLS:
                forward(globals(), _TOOLS[name], name)
        if name not in globals():
            raise AttributeError(f"module 'shardplug' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})


# A script may call `init_process_group` before it uses a name, and that must survive restarts too.
if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
    import_module("shardplug_launch.restarts").install()
