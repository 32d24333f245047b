"""The code in docs/modules.md and docs/testing.md runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def examples(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.ranks(2)
def test_the_modules_page():
    names = {}
    exec("\n".join(examples("modules.md")), names)
    assert names["model"][0].weight.local_tensor().shape == (500, 8)


@pytest.mark.ranks(2)
def test_the_tests_on_the_testing_page(world_size):
    names = {}
    exec("\n".join(examples("testing.md")[:2]), names)
    names["test_integers_have_no_mean"]()
    names["test_linear"]()
    names["test_a_sum_takes_one_collective"](world_size)


@pytest.mark.ranks(4)
def test_the_mesh_on_the_testing_page():
    names = {}
    exec("\n".join(examples("testing.md")[:3]), names)
    names["test_linear_on_a_mesh"]()


@pytest.mark.ranks(2, device="sim")
def test_the_device_on_the_testing_page(device):
    names = {}
    exec(examples("testing.md")[0] + examples("testing.md")[5], names)
    names["test_a_sum_does_not_stop_the_host"](device)


def test_the_pool_on_the_testing_page():
    names = {}
    exec(examples("testing.md")[3], names)
    assert names["pool"].world_size == 2


def test_the_checker_on_the_testing_page():
    # In a process of its own, as importing torch's samples changes its global settings.
    subprocess.run([sys.executable, "-c", examples("testing.md")[4]], check=True, timeout=300)
