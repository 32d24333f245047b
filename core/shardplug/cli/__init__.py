"""The `shardplug` command.

Each module here adds its subcommands with `add_commands`, and imports torch only when one runs.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from shardplug.cli import _check, _contributed, _doctor, _listing, _new, _run

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="shardplug", description="Split PyTorch tensors and models across processes."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (_run, _listing, _new, _check, _doctor):
        module.add_commands(commands)
    parser.set_defaults(command=None)
    arguments = list(sys.argv[1:] if argv is None else argv)
    name = arguments[0] if arguments else "--help"
    if name.startswith("-"):
        for entry, plugin in {item[0].name: item for item in _contributed.declared()}.values():
            commands.add_parser(entry.name, help=f"added by the plugin {plugin!r}")
    elif name not in commands.choices:
        parser, arguments = _contributed.parser_for(name, parser.error), arguments[1:]
    options = parser.parse_args(arguments)
    if name.startswith("-") and options.version:
        options.command = _version
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = options.command(options) or 0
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
