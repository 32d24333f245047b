"""A decoded token and a fused training step, beside the same in another checkout of shardplug.

    python benchmarks/against.py ../older

Build the other checkout's C first, as `make setup` does. Each side runs two ranks, which sleep
while the other side takes its turn. Where a process's weights land in memory moves its speed by a
few percent, so the ranks are started anew several times.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import harness

WORKS = {"decode": "A decoded token", "train": "A training step, with `fused=True`"}


def serve(work: str) -> None:
    """A rank: take a turn for each line of input, and print its time."""
    import llama
    from checks import decoder
    from training import trainer

    model = llama.build(30, 49152).eval() if work == "decode" else llama.build(8, 1024)
    step = (decoder if work == "decode" else trainer)(llama.with_shardplug(model))
    for _ in sys.stdin:
        print(1000 * harness.seconds(step), flush=True)


def start(root: Path, work: str, stack: ExitStack) -> Callable[[], float]:
    """Start two ranks on the code in `root`. Returns a function that has them take a turn."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    paths = os.pathsep.join(map(str, [root / "core", *root.glob("plugins/*")]))
    shared = {"PYTHONPATH": paths, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [
        stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", f"import against; against.serve({work!r})"],
                cwd=Path(__file__).parent,
                env=os.environ | shared | {"RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
        )
        for rank in range(2)
    ]
    for rank in ranks:
        stack.callback(rank.stdin.close)  # both must hear that it is over before either is awaited

    def turn() -> float:
        for rank in ranks:
            rank.stdin.write(b"\n")
        return max(float(rank.stdout.readline()) for rank in ranks)

    return turn


def main() -> None:
    parser = harness.options(__doc__, rounds=30)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--starts", type=int, default=4, help="how often the ranks start anew")
    args = parser.parse_args()
    roots = {harness.OURS: Path(__file__).resolve().parents[1], "other": args.other.resolve()}
    results = []
    for work, title in WORKS.items():
        samples: dict[str, list[float]] = {name: [] for name in roots}
        for _ in range(args.starts):
            with ExitStack() as stack:
                turns = {name: start(root, work, stack) for name, root in roots.items()}
                for name, times in harness.take_turns(turns, args.rounds, swap=True).items():
                    samples[name] += times
        results.append(harness.Result(title, "ms", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
