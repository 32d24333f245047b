"""Random chains of ops on a 2 x 2 mesh give dense's values and gradients."""

import random

import pytest
import torch
from tests.ops.test_chains import STEPS

from shardplug.testing import assert_equals_dense, sample_layouts


@pytest.mark.ranks(4)
@pytest.mark.parametrize("seed", range(4))
def test_chains(seed):
    rng = random.Random(seed)
    for _ in range(10):
        shapes = [[rng.randint(1, 5) for _ in range(rng.randint(1, 3))] for _ in range(2)]
        layouts = [rng.choice([*sample_layouts(shape, (2, 2)).values()]) for shape in shapes]
        steps = [(name, rng.randrange(8)) for name in rng.choices([*STEPS], k=rng.randint(2, 6))]

        def chain(x, y, steps=steps):
            for name, n in steps:
                x = STEPS[name](x, y, n) if x.numel() < 2000 else x
            return x

        inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        try:
            assert_equals_dense(chain, *inputs, specs=[layouts], rtol=1e-7, atol=1e-7)
        except Exception as error:
            error.add_note(f"The steps were {steps}")
            raise
