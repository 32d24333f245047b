"""Random chains of moves and ops on a mesh give dense's values and derivatives."""

import math

import pytest
import torch
from tests.mesh_slow import programs

import shardplug
from shardplug import collectives
from shardplug.errors import AliasError

pytestmark = pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
MESHES = {4: (2, 2), 6: (2, 3), 8: (2, 2, 2)}


def axes_of(sizes):
    ranks = torch.arange(math.prod(sizes)).view(sizes)
    lines = (ranks.movedim(dim, -1).reshape(-1, size).tolist() for dim, size in enumerate(sizes))
    return [collectives.subgroup(shardplug.group_of(), each) for each in lines]


def agrees(seed, axes):
    """Compare one program with dense. False if it was refused, as a write to a copy may be."""
    expected = programs.Program(seed, ()).run()
    try:
        for _ in range(2):  # the second time, every decision is cached
            program = programs.Program(seed, axes)
            torch.testing.assert_close(program.run(), expected, rtol=1e-6, atol=1e-6)
    except AliasError:
        return False
    except Exception as error:
        error.add_note("\n".join([f"The program of seed {seed}:", *program.log]))
        raise
    return True


@pytest.mark.ranks(*MESHES)
def test_programs(world_size):
    shardplug.register_plugin(programs)
    axes, seeds = axes_of(MESHES[world_size]), range(1000 * world_size, 1000 * world_size + 20)
    assert sum(agrees(seed, axes) for seed in seeds) > 0.8 * len(seeds)
