"""One rank's work on layouts and decisions follows the sizes of its axes, and not of the job."""

import functools
import gc
import math
import sys

import pytest
import torch
import transformers
from benchmarks import fake_mesh

import shardplug

pytestmark = pytest.mark.usefixtures("no_world")


@functools.cache
def lines_run(*sizes, world_size=None):
    """How many lines of Python a block's first step takes, on a fake process group."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    with fake_mesh.job(world_size or math.prod(sizes), sizes) as axes:
        fake_mesh.first_step(*axes)  # it loads the plugins, and compares the axes
        gc.collect()
        before = sys.gettrace()
        gc.disable()  # which layouts are still interned must not depend on the collector
        sys.settrace(trace)
        try:
            layout = fake_mesh.first_step(*axes)
        finally:
            sys.settrace(before)
            gc.enable()
        assert layout.groups == tuple(axes[:2])
    return count


def test_ranks_outside_the_mesh_cost_nothing():
    assert lines_run(8, 8, 16, world_size=16384) == lines_run(8, 8, 16)


def test_128_times_the_ranks_take_less_than_twice_the_work():
    assert lines_run(2, 2, 2) < lines_run(8, 8, 16) < 2 * lines_run(2, 2, 2)


def test_the_cost_of_an_axis_does_not_depend_on_the_others():
    large, small = (
        lines_run(8, 8, 16) - lines_run(8, 2, 16),
        lines_run(2, 8, 2) - lines_run(2, 2, 2),
    )
    assert large - small < 768  # one line for each of the ranks that the large mesh gains


def test_a_llama_takes_a_step_as_one_of_1024_ranks():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=16, **sizes))
    with fake_mesh.job(1024, ()):
        shardplug.parallelize(model, data=8, context=8, tensor=16, fully_shard=True)
        logits = model(torch.randint(32, (8, 32))).logits
        logits.square().mean().backward()
        assert logits.shape == (8, 32, 32)
        assert model.model.layers[0].mlp.up_proj.weight.grad.local_tensor().numel() == 8
