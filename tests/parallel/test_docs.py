"""The recipes in the manual run."""

import pytest
from tests.test_manual import run

import shardplug


@pytest.mark.ranks(2)
def test_the_recipes():
    assert run("docs/parallel.md").shardplug is shardplug
