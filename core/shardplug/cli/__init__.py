"""The `shardplug` command.

Each module here adds its subcommands with `add_commands`, and imports torch only when one runs.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from shardplug.cli import _listing, _run

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="shardplug", description="Split PyTorch tensors and models across processes."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (_listing, _run):
        module.add_commands(commands)
    parser.set_defaults(command=None)
    options = parser.parse_args(argv)
    if options.version:
        options.command = _version
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _version(options: argparse.Namespace) -> int:
    from importlib.metadata import version

    print("shardplug", version("shardplug"))
    return 0
