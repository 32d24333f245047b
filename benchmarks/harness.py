"""Contenders take turns, so that a busy machine slows all of them alike."""

import argparse
import ctypes
import gc
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.distributed as dist

OURS = "shardplug"


@dataclass
class Result:
    """Each contender's samples of one piece of work. The first contender is ours."""

    work: str
    unit: str
    samples: dict[str, list[float]]

    def speed_up(self, name: str) -> float:
        """How many times better than `name` ours is: the median over rounds of their ratio."""
        pairs = zip(next(iter(self.samples.values())), self.samples[name], strict=True)
        return statistics.median(a / b if "/s" in self.unit else b / a for a, b in pairs)


def options(doc: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--rounds", type=_at_least_two, default=rounds, help="timed turns for each")
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    return parser


def _at_least_two(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("a spread takes at least 2 rounds")
    return int(text)


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The time of one call."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def restart_peak() -> float:
    """Hand free memory back, so that the peak starts again from what is in use. Returns that."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def take_turns(
    turns: dict[str, Callable[[], float]], rounds: int, swap: bool = False
) -> dict[str, list[float]]:
    """What each turn returns, after one round to warm up. `swap` reverses every second round."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for count in range(1 + rounds):
        for name, turn in list(turns.items())[:: -1 if swap and count % 2 else 1]:
            if dist.is_initialized():
                dist.barrier()  # gloo sleeps as it waits, which leaves the cores to a dense turn
            samples[name].append(turn())
    return {name: values[1:] for name, values in samples.items()}


def table(results: Iterable[Result]) -> str:
    """Markdown: a row for each contender."""
    rows = ["| Work | Contender | Median | Quartiles | shardplug's lead |", "|---|---|--:|--:|--:|"]
    for result in results:
        for at, (name, values) in enumerate(result.samples.items()):
            low, middle, high = map(number, statistics.quantiles(values, method="inclusive"))
            compared = at and all(values)  # a count of nothing has no ratio
            work, lead = (
                "" if at else result.work,
                f"{result.speed_up(name):.2f}x" if compared else "",
            )
            rows.append(f"| {work} | {name} | {middle} {result.unit} | {low} to {high} | {lead} |")
    return "\n".join(rows)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def report(results: list[Result], path: Path | None) -> None:
    if dist.is_initialized():
        dist.barrier()
        if dist.get_rank():
            return
    print(table(results), flush=True)
    if path:
        exact = json.dumps([asdict(result) for result in results])
        path.write_text(
            json.dumps(json.loads(exact, parse_float=lambda text: round(float(text), 2)))
        )
