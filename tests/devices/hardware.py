"""Where these tests run. `make gpu` sets the variables, and without them it is the simulation."""

import json
import os

import pytest

DEVICE = os.environ.get("TEST_DEVICE", "sim")
MOST = int(os.environ.get("TEST_RANKS", "4"))
"""How many ranks the device's backend can serve."""
ENV = json.loads(os.environ.get("TEST_RANK_ENV", "{}"))
SIZES = sorted({min(2, MOST), MOST}) if "TEST_RANKS" in os.environ else [2]


def on_ranks(*sizes, cpu_backend=(True, False)):
    """The `ranks` marker for the device. By default it runs with and without a CPU backend."""
    if any(size > MOST for size in sizes):
        return pytest.mark.skip(reason=f"it needs {max(sizes)} ranks, and the device serves {MOST}")
    options = {"device": DEVICE, "cpu_backend": cpu_backend, "env": ENV, "timeout": 300}
    return pytest.mark.ranks(*(sizes or SIZES), **options)
