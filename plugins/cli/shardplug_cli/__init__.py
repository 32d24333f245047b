"""The `shardplug` command.

A subcommand's module adds it with `add_commands`, and imports torch only when it runs.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from shardplug import settings
from shardplug_cli import _check, _contributed, _doctor, _listing, _new, _run
from shardplug_cli._output import reader_has_left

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

    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and not arguments[0].startswith("-"):
        try:
            settings.check_platform()
        except NotImplementedError as error:
            print(f"shardplug: {error}", file=sys.stderr)
            return 1
        if arguments[0] not in commands.choices:
            parser = _contributed.parser_for(arguments.pop(0), commands.choices, parser.error)
        return _execute(parser.parse_args(arguments))

    # There is no command. The help lists the plugins' commands too, but imports none of them.
    for entry, plugin in _contributed.announced():
        if entry.name not in commands.choices:
            commands.add_parser(entry.name, help=f"added by the plugin {plugin!r}")
    if parser.parse_args(arguments).version:
        line = f"shardplug {version('shardplug')}"
        return _execute(argparse.Namespace(command=lambda _: print(line)))
    parser.print_help(sys.stderr)
    return 2


def _execute(options: argparse.Namespace) -> int:
    # The status if the output's reader leaves early, as `head` does. A check has not passed then.
    status = 1 if options.command in (_check.check, _doctor.doctor) else 0
    try:
        status = options.command(options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if not reader_has_left():  # it was one of the command's own pipes, so the command failed
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
    return status
