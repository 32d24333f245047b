"""`run`: its options. `_launch` does the work."""

import argparse
import os
from typing import Any

from shardplug_cli._arguments import positive_int, whole_number

# torchrun's options for more than one machine, handed on as they are.
_NODE_OPTIONS = (
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on several ranks",
        description="Run a script on several ranks. What follows SCRIPT goes to the script.",
        usage="%(prog)s -n N [options] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        dest="ranks",
        type=positive_int,
        required=True,
        metavar="N",
        help="ranks on this machine",
    )
    parser.add_argument(
        "--threads",
        type=positive_int,
        metavar="T",
        help="threads for each rank (default: OMP_NUM_THREADS, or an equal share of the cores)",
    )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=whole_number,
        default=0,
        metavar="R",
        help="how many times to start all the ranks again after one fails (default: 0)",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="compare each sharded call, forward and backward, with the dense op",
    )
    parser.add_argument(
        "--verify-limit",
        type=positive_int,
        metavar="BYTES",
        help="the most that --verify may gather for one call (default: 1073741824, or 1 GiB)",
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every rank's traceback")
    nodes = parser.add_argument_group("several machines", "These mean what they do to torchrun.")
    for name in _NODE_OPTIONS:
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        nodes.add_argument(*flags, dest=name, metavar=name.rpartition("-")[2].upper())
    # One list: were SCRIPT an argument of its own, argparse would drop a `--` that follows it.
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=_run, parser=parser)


def _run(options: argparse.Namespace) -> int:
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        options.parser.error("give the script to run, as in: shardplug run -n 2 train.py")
    if not options.module and not os.path.isfile(script[0]):
        options.parser.error(f"there is no file {script[0]!r}")
    if options.verify_limit and not options.verify:
        options.parser.error("--verify-limit has no effect without --verify")
    verify = {"limit": options.verify_limit} if options.verify_limit else {}
    given = {name: value for name in _NODE_OPTIONS if (value := getattr(options, name))}

    from shardplug_cli._launch import launch

    return launch(
        ["-m" if options.module else "--", *script],
        ranks=options.ranks,
        threads=options.threads,
        max_restarts=options.max_restarts,
        node_options=given,
        verbose=options.verbose,
        verify=verify if options.verify else None,
    )
