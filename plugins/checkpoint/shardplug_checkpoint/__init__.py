"""Checkpoints as a folder of safetensors files and a manifest. docs/checkpoints.md has the format.

Every process that uses shardplug imports this module, so the rest loads when it is first needed.
"""

import re
import sys
from typing import Any

import shardplug
from shardplug.errors import CheckpointError

_URL = re.compile(r"\w+://")


@shardplug.hookimpl
def shardplug_save(state: Any, path: str, process_group: Any) -> bool:
    from shardplug_checkpoint._save import save

    if _URL.match(path):
        return False
    save(state, path, process_group)
    return True


@shardplug.hookimpl
def shardplug_load(state: Any, path: str, process_group: Any) -> bool:
    from shardplug_checkpoint._load import load

    if _URL.match(path):
        return False
    load(state, path, process_group)
    return True


@shardplug.hookimpl
def shardplug_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        description="Write a checkpoint's tensors, whole, as one ordinary safetensors file.",
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder from shardplug.save")
    parser.add_argument(
        "out", metavar="OUT", help="a .safetensors file, or a folder to put model.safetensors in"
    )
    parser.add_argument(
        "--key",
        help="export the tensors under this dotted key, or all if it is '' "
        "(default: 'model' if the checkpoint has it, or else all)",
    )
    parser.set_defaults(command=_run_export)


def _run_export(options: Any) -> int:
    from shardplug_checkpoint._export import export

    try:
        print(export(options.checkpoint, options.out, options.key))
    except (CheckpointError, OSError, ValueError) as error:
        print(f"shardplug export: {error}", file=sys.stderr)
        return 1
    return 0
