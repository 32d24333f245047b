"""`make gpu`: run the device tests on CUDA and NCCL, and then time shardplug beside DTensor.

Arguments that it does not know go to pytest. `--device sim` rehearses it with no card.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardplug.testing import RankError, RankPool

ROOT = Path(__file__).parents[2]
MESH = 4  # the ranks that the tests of a mesh need


class Way(NamedTuple):
    """A way to start ranks on this machine's cards."""

    name: str
    ranks: int
    env: dict


ALONE = Way("one rank", 1, {})


def ways(cards, nccl_version):
    """A card for each rank if there are several, and shared cards if a mesh needs more ranks."""
    found = [Way("a card for each rank", cards, {})] * (cards > 1)
    if cards < MESH:
        if nccl_version >= (2, 30):
            env = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
            found.append(Way("shared cards, by NCCL_MULTI_RANK_GPU_ENABLE", MESH, env))
        # NCCL allows one card to ranks that it takes for different hosts. They talk over loopback.
        env = {"NCCL_HOSTID": "rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        found.append(Way("shared cards, by an NCCL_HOSTID for each rank", MESH, env))
    return found


def obstacle(way, device):
    """Why torch alone cannot all-reduce in this way, or None if it can."""

    def count():
        dist.all_reduce(total := torch.ones(1, device=device))
        assert total.item() == way.ranks

    try:
        with RankPool(way.ranks, env=way.env, device=device, timeout=90) as pool:
            pool.run(count)
    except RankError as error:
        return str(error).splitlines()[0]
    return None


def passes(way, device, arguments):
    env = {
        "TEST_DEVICE": device,
        "TEST_RANKS": str(way.ranks),
        "TEST_RANK_ENV": json.dumps(way.env),
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32 rounds by more than the tests' tolerances
    }
    # What torch warns of on a card, such as a thread that has no context yet, is no failure.
    command = [sys.executable, "-m", "pytest", "tests/devices", "-Wdefault", *arguments]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **env}).returncode == 0


def timings(way, device, small):
    """The benchmarks' table. DTensor needs a number of ranks that divides the model's 4 heads."""

    def measure():
        sys.path.append(str(ROOT / "benchmarks"))
        import devices

        return devices.table(device, small)

    ranks = max(n for n in (1, 2, 4) if n <= (min(way.ranks, 2) if way.env else way.ranks))
    with RankPool(ranks, env=way.env, device=device, timeout=1200) as pool:
        return f"On {ranks} of the ranks, with {way.name}:\n\n{pool.run(measure)[0]}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.devices", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    options, arguments = parser.parse_known_args(argv)
    if (device := options.device) == "sim":
        machine, candidates = "the simulated accelerator", ways(1, (0, 0))
    elif not torch.cuda.is_available() or not dist.is_nccl_available():
        lacks = "finds no card" if torch.version.cuda else "was built without CUDA"
        lacks = "was built without NCCL" if torch.cuda.is_available() else lacks
        print(f"No GPU can be used, so nothing was run: torch {torch.__version__} {lacks}.")
        print("`make test-slow` runs the same tests on the simulated accelerator.")
        return 1
    else:
        cards, version = torch.cuda.device_count(), torch.cuda.nccl.version()
        machine = f"{cards} x {torch.cuda.get_device_name()}, NCCL {'.'.join(map(str, version))}"
        candidates = ways(cards, version[:2])

    obstacles = {way.name: obstacle(way, device) for way in candidates}
    usable = [way for way in candidates if not obstacles[way.name]] or [ALONE]
    passed = {way.name: passes(way, device, arguments) for way in usable}
    print(f"\n{machine}, torch {torch.__version__}")
    for name, reason in obstacles.items():
        if reason:
            print(f"Not run with {name}, where a plain all-reduce fails: {reason}")
    for way in usable:
        outcome = "passed" if passed[way.name] else "FAILED"
        print(f"The tests {outcome} on {way.ranks} ranks, with {way.name}.", flush=True)
    print(f"\n{timings(usable[0], device, small=device == 'sim')}")
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
