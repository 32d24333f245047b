"""Short forms of the soak and of the sanitizer runs."""

import sys
from subprocess import run

import pytest
from tests.shm import sanitize, soak


@pytest.mark.ranks(2, 4)
def test_soak():
    growth = soak.soak(1500, seed=0)
    assert growth["descriptors"] == growth["mappings"] == 0
    assert growth["bytes"] < soak.ALLOWED_GROWTH


@pytest.mark.skipif(not sanitize.library("libasan.so"), reason="needs GCC's sanitizers")
def test_the_protocol_under_the_sanitizers():
    command = [sys.executable, sanitize.__file__, "--collectives=2000", "--only=thread"]
    result = run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
