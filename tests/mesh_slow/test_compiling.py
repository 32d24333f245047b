"""Both ways to compile give the dense values and gradients on a mesh, and after `parallelize`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import mesh_layouts
from tests.compile.test_modules import Block, assert_trains_alike, pytestmark  # noqa: F401
from torch import nn

import shardplug
from shardplug import compile_module, parallelize
from shardplug.errors import FallbackWarning

KINDS = {
    "data": {"data": 4},
    "fully sharded": {"data": 4, "fully_shard": True},
    "tensor": {},
    "fully sharded and tensor": {"data": 2, "fully_shard": True},
}
COMPILERS = {
    "compile_module": lambda model: compile_module(model, backend="aot_eager"),
    "a layer": lambda model: (compile_module(model[1], backend="aot_eager"), model)[1],
    "torch.compile": lambda model: torch.compile(model, backend="aot_eager"),
}


def on_a_mesh(body=None):
    torch.compiler.reset()
    dense = Block(body).double()
    model = copy.deepcopy(dense)
    for layer, name in [(model.up, "blocks"), (model.down, "nested")]:
        layout = mesh_layouts(layer.weight.shape)[name]
        layer.weight = nn.Parameter(shardplug.reshard(layer.weight.detach(), layout))
    return dense, model


@pytest.mark.ranks(4)
def test_a_module_with_several_axes_is_one_graph():
    dense, model = on_a_mesh()
    assert_trains_alike(dense, torch.compile(model, backend="aot_eager"))
    assert_trains_alike(dense, compile_module(model, backend="aot_eager", fullgraph=True))


@pytest.mark.ranks(4)
def test_all_ranks_of_a_mesh_hear_that_one_cannot_trace():
    def body(block, x):
        if block.rank == 0:
            torch._dynamo.graph_break()
        return block.down(block.up(x))

    dense, model = on_a_mesh(body)
    with pytest.warns(FallbackWarning, match="another rank" if dist.get_rank() else "cannot trace"):
        assert_trains_alike(dense, compile_module(model, backend="aot_eager"))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_parallelized_model(kind, compiler):
    if compiler == "compile_module" and "fully" in kind:  # lone layers have most weights
        warnings.filterwarnings("ignore", "compile_module leaves some of Sequential eager")
    torch.compiler.reset()
    dense = nn.Sequential(nn.Linear(4, 4), Block()).double()
    model = parallelize(copy.deepcopy(dense), **KINDS[kind])
    assert_trains_alike(dense, COMPILERS[compiler](model), 5, 4)
