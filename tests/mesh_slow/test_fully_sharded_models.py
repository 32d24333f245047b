"""Fully sharded Hugging Face models, beside the other axes, from the meta device and from files."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.sharding.helpers import assert_close, assert_same_state, built_on
from tests.transformers import zoo
from tests.transformers.test_loading import load, saved
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import shardplug
from shardplug import full_tensor, layout_of
from shardplug.rules import tensors_in

pytestmark = pytest.mark.ranks(4)
MESH = {"data": 2, "tensor": 2, "fully_shard": True}


def steps(model, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(**zoo.batch_for(model)).loss)
        losses[-1].backward()
        losses.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return losses


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"data": 4}),
        ("llama", {"data": 2, "tensor": 2}),
        ("llama", {"data": 2, "tensor": 2, "sequence_parallel": True}),
        ("llama", {"data": 2, "context": 2}),
        ("mixtral", {"data": 4, "expert_parallel": True}),
        ("t5", {"data": 4}),
        ("bert", {"data": 2, "tensor": 2}),
        ("vit", {"data": 4}),
    ],
    ids=str,
)
def test_training_matches_dense(name, options):
    model, dense = pair(zoo.build(name).train(), fully_shard=True, **options)
    assert zoo.share_of(model) <= (0.55 if "context" in options else 0.36)
    assert_runs_alike(steps, model, dense)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_and_generation(reentrant):
    def program(model):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        losses = steps(model.train())
        prompt = torch.tensor([[3, 4, 5]])
        return [*losses, model.eval().generate(prompt, max_new_tokens=3, num_beams=1 + reentrant)]

    assert_runs_alike(program, *pair(zoo.build("llama"), **MESH))


def test_a_gather_in_bfloat16_equals_a_call_with_cast_parameters():
    model, dense = pair(zoo.build("llama"), data=4, fully_shard=True, gather_dtype=torch.bfloat16)
    batch = zoo.batch_for(dense)
    cast = {path: x.bfloat16() for path, x in dense.named_parameters()}
    outputs = model(**batch), torch.func.functional_call(dense, cast, (), batch)
    torch.testing.assert_close(full_tensor(outputs[0].logits), outputs[1].logits)
    for each in outputs:
        each.loss.backward()
    for x, y in zip(model.parameters(), dense.parameters(), strict=True):
        assert x.grad.dtype is torch.float32
        assert (full_tensor(x.grad) - y.grad).norm() < 0.02 * y.grad.norm()


def test_training_resumes_on_another_mesh(tmp_path):
    dense = zoo.build("llama")
    models = dense, pair(dense, **MESH)[0], pair(dense, data=4, fully_shard=True)[0]
    optimizers = [torch.optim.AdamW(x.parameters(), 0.01, eps=1e-3, fused=True) for x in models]

    def run(at):
        torch.manual_seed(1)
        return steps(models[at], optimizers[at])[-2]

    assert_close(run(1), run(0))
    for x, state in optimizers[1].state.items():
        assert state["exp_avg"].local_tensor().shape == x.local_tensor().shape
    shardplug.save({"model": models[1], "optimizer": optimizers[1]}, tmp_path / "run")
    shardplug.load({"model": models[2], "optimizer": optimizers[2]}, tmp_path / "run")
    assert_close(run(2), run(0))


class Allocations(TorchDispatchMode):
    """Notes the size of each block of float64 memory that an op returns."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            for x in tensors_in(result):
                if x.dtype is torch.float64 and not x.is_meta:
                    self.sizes[x.untyped_storage()] = x.untyped_storage().nbytes()
        return result


def allocations(model, **options):
    for layer in model:
        layer.reset_parameters = lambda: None  # which draws all values, a block at a time
    with Allocations() as made:
        shardplug.parallelize(model, **options)
    return list(made.sizes.values())


def test_a_meta_model_gets_only_its_final_parts_and_the_dense_values():
    def build():
        layers = nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.LayerNorm(8)
        return nn.Sequential(*layers)

    with torch.device("meta"):
        model = build()
    torch.manual_seed(100 + dist.get_rank())
    assert_same_state(shardplug.parallelize(model, **MESH), built_on(0, build))
    assert sorted(layout_of(model[0].weight).roles.values()) == ["compute", "storage"]

    with torch.device("meta"):
        model = build().double()
    sizes = allocations(model, **MESH)
    assert sum(sizes) == sum(x.local_tensor().nbytes for x in model.parameters())


@pytest.mark.parametrize("other", ["tensor", "context"])
def test_the_first_rank_sends_the_others_only_their_parts(other):
    def build():
        layers = nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)
        return nn.Sequential(*layers, nn.BatchNorm1d(3)).double()

    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = built_on(0, build)
    sizes = allocations(model, data=2, fully_shard=True, **{other: 2})
    assert dist.get_rank() == 0 or max(sizes) <= model[0].weight.nbytes / 2
    dense = built_on(0, build)
    assert_same_state(model, dense)
    assert_runs_alike(lambda each: each(torch.randn(4, 3, 8).double()), model, dense)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_from_pretrained_reads_only_each_ranks_boxes(name, tmp_path, monkeypatch):
    dense, sizes, read = saved(name, tmp_path), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(read(*args)) or sizes[-1])
    model = load(tmp_path, **MESH, expert_parallel=name == "mixtral")
    assert sum(sizes) == sum(x.local_tensor().nbytes for x in model.parameters())
    assert zoo.share_of(model) < 0.33
    assert_same_state(model, dense)
    assert_runs_alike(steps, model, dense)


def test_from_pretrained_takes_a_mesh_and_refuses_options_that_conflict(tmp_path):
    dense = saved("llama", tmp_path)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))["data"]
    model = load(tmp_path, mesh=mesh, fully_shard=True)
    assert [group.size for group in layout_of(model.lm_head.weight).groups] == [2]
    assert_same_state(model, dense)
    with pytest.raises(ValueError, match="data is an option of parallelize"):
        load(tmp_path, data=4, process_group=mesh.get_group())
    with pytest.raises(shardplug.errors.PlanError, match="does not fit"):
        load(tmp_path, data=4, memory_per_rank=100)
    with pytest.raises(ValueError, match="the job has 4"):
        load(tmp_path, data=3)


def test_a_model_on_a_mesh_is_resized_and_saved(tmp_path):
    model, dense = pair(zoo.build("llama", tie_word_embeddings=False), **MESH)
    roles = layout_of(model.lm_head.weight).roles

    def program(each):
        each.resize_token_embeddings(60)
        return steps(each)

    assert_runs_alike(program, model, dense)
    assert layout_of(model.lm_head.weight).roles == roles and zoo.share_of(model) < 0.33
    model.save_pretrained(tmp_path)
    assert_same_state(model, type(dense).from_pretrained(tmp_path))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch hides it, unless it is an error
def test_compiling_a_fully_sharded_model_keeps_its_values():
    dense = built_on(0, lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
    model, _ = pair(dense, data=4, fully_shard=True)
    other, twin = copy.deepcopy(model), copy.deepcopy(dense)
    other.compile(backend="eager")

    def program(each):
        for _ in range(2):
            (out := each(torch.randn(5, 4))).sin().sum().backward()
        return out

    assert_runs_alike(program, other, twin)
    shardplug.compile_module(model[0], backend="eager", fullgraph=True)
    assert_runs_alike(program, model, dense)
