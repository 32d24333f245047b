"""Tensors come back the same, whatever the ranks, layouts and dtypes."""

import itertools
import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from tests.checkpoint.helpers import cut, manifest_of, replicas, same, shard_files, strays
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug import Box
from shardplug.errors import MismatchError
from shardplug.testing import RankPool, sample_specs
from shardplug_checkpoint import _boxes, _manifest, _reader, _save


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shape", [(5, 7, 3), (2,), (), (0, 3)])
def test_every_layout_loads_into_every_other(shape, tmp_path, monkeypatch):
    # Small enough that pieces span several blocks and steps, and do not line up with them.
    monkeypatch.setattr(_manifest, "BLOCK_SIZE", 48)
    monkeypatch.setattr(_save, "_STEP", 100)
    monkeypatch.setattr(_reader, "STEP", 70)
    specs = [None, *sample_specs(shape).values()]
    values = [torch.randn(shape) for _ in specs]
    saved = [cut(x, spec) if spec else x for x, spec in zip(values, specs, strict=True)]
    shardplug.save({"all": saved}, tmp_path)
    for spec in specs:
        blanks = [shardplug.zeros(spec, shape) if spec else torch.zeros(shape) for _ in specs]
        shardplug.load({"all": list(blanks)}, tmp_path)
        for blank, value in zip(blanks, values, strict=True):
            layout = shardplug.layout_of(blank)
            mine = shardplug.to_local(value, layout) if layout else value
            assert torch.equal(blank.local_tensor() if layout else blank, mine), spec


def test_rows_on_two_ranks_load_as_columns_on_three_and_with_no_ranks(tmp_path):
    x = torch.arange(15.0).view(5, 3)

    def load():
        state = shardplug.load({"x": shardplug.zeros(chunks(1), 5, 3)}, tmp_path)
        return state["x"].local_tensor()

    with RankPool(2) as pool:
        pool.run(lambda: shardplug.save({"x": cut(x)}, tmp_path))
    with RankPool(3) as pool:
        assert torch.equal(torch.cat(pool.run(load), 1), x)
    assert same(shardplug.load({"x": torch.zeros(5, 3)}, tmp_path)["x"], x)
    assert not dist.is_initialized()


@pytest.mark.ranks(2)
def test_every_dtype_keeps_its_bits(tmp_path):
    warnings.filterwarnings("ignore", "Complex|.*experimental")
    every = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    dtypes = sorted((x for x in every if not str(x).startswith("torch.q")), key=str)
    assert {torch.complex128, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2} < set(dtypes)
    rank, saved, loaded, bits = dist.get_rank(), {}, {}, {}
    for dtype in dtypes:
        high = 2 if dtype is torch.bool else 256
        bits[dtype] = torch.randint(high, (4, 2 * dtype.itemsize), dtype=torch.uint8)
        saved[dtype] = shardplug.from_local(bits[dtype].chunk(2)[rank].view(dtype), 0)
        loaded[dtype] = shardplug.empty(chunks(1), 4, 2, dtype=dtype)
    shardplug.save(saved, tmp_path)
    shardplug.load(loaded, tmp_path)
    for dtype, x in loaded.items():
        assert torch.equal(x.local_tensor().view(torch.uint8), bits[dtype].chunk(2, 1)[rank]), dtype
    with safe_open(shard_files(tmp_path)[rank], "pt") as file:
        assert len([file.get_tensor(name) for name in file.keys()]) == len(dtypes)  # noqa: SIM118


@pytest.mark.ranks(2)
def test_views_and_pending_sums_are_saved_by_value(tmp_path):
    x, z = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    only_first = cut(x, chunks(0, [0]))
    views = [torch.t, lambda x: x[:, ::2], lambda x: x[0], lambda x: x[1], lambda x: x.flatten()]
    state = {"views": [view(y) for y in (x, cut(x, chunks(1)), only_first) for view in views]}
    state["odd"] = [z, z.conj(), z.conj().imag, x[0].expand(2, 6)]
    shardplug.save({**state, "sum": shardplug.PartialTensor.from_local(x)}, tmp_path)
    loaded = shardplug.load({}, tmp_path)
    assert all(map(same, loaded["views"], [view(x) for view in views] * 3))
    assert all(map(same, loaded["odd"], state["odd"]))
    assert same(loaded["sum"], 2 * x)


@pytest.mark.ranks(2)
def test_loading_into_a_view_writes_its_base(tmp_path):
    x = torch.randn(4, 6)
    shardplug.save({"t": x.t(), "flat": x.flatten(), "rows": x[:2]}, tmp_path)
    for key, view in {"t": torch.t, "flat": torch.flatten, "rows": lambda x: x[:2]}.items():
        for base in (torch.zeros(4, 6), shardplug.zeros(chunks(1), 4, 6)):
            shardplug.load({key: view(base)}, tmp_path)
            assert same(view(base), view(x))


def test_floats_are_converted_and_inference_tensors_filled(tmp_path):
    x = torch.randn(3)
    shardplug.save({"a": x, "b": x}, tmp_path)
    with torch.inference_mode():
        frozen = torch.zeros(3)
    state = shardplug.load({"a": torch.zeros(3, dtype=torch.bfloat16), "b": frozen}, tmp_path)
    assert same(state["a"], x.bfloat16())
    assert same(frozen, x)


def test_a_graph_from_before_the_load_refuses_to_run(tmp_path):
    x = nn.Parameter(torch.ones(3))
    shardplug.save({"x": x * 2}, tmp_path)
    loss = (x * x).sum()
    shardplug.load({"x": x}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.ranks(3)
def test_tied_parameters_are_stored_once_and_stay_tied(tmp_path):
    model = shardplug.shard_module(tied_model(), shardplug.ShardingPlan({"0.weight": chunks()}))
    weight = shardplug.full_tensor(model[0].weight).detach()
    shardplug.save(model.state_dict(), tmp_path)
    assert "2.weight" not in manifest_of(tmp_path)["tensors"]

    untied = tied_model()
    untied[2].weight = nn.Parameter(torch.zeros(5, 4))
    with torch.device("meta"):
        on_meta, sharded = tied_model(), tied_model()
    shardplug.shard_module(sharded, shardplug.ShardingPlan({"0.weight": chunks(1)}))
    for target in (untied, on_meta, sharded):
        assert shardplug.load(target, tmp_path) is target
        assert same(target[0].weight, weight)
        assert same(target[2].weight, weight)
        assert (target[0].weight is target[2].weight) == (target is not untied)
        assert target[0].weight.requires_grad
        assert same(target[1].running_var, torch.ones(4))


def test_a_tie_cannot_take_two_values(tmp_path):
    model = tied_model()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    shardplug.save(state, tmp_path)
    assert same(shardplug.load(tied_model(), tmp_path)[0].weight, model[0].weight)
    state["2.weight"][4, 3] += 1
    shardplug.save(state, tmp_path)
    with pytest.raises(ValueError, match=r"'2\.weight': it is tied to '0\.weight'"):
        shardplug.load(model, tmp_path)


@pytest.mark.ranks(2)
def test_meta_tensors_are_replaced_in_their_own_layout(tmp_path):
    x = torch.randn(3, 4)
    shardplug.save({"a": cut(x), "b": x}, tmp_path)
    state = shardplug.load({"a": x.to("meta"), "b": cut(x.to("meta"), chunks(1))}, tmp_path)
    assert type(state["a"]) is torch.Tensor
    assert state["b"].local_tensor().shape == (3, 2)
    assert same(state["a"], x)
    assert same(state["b"], x)


@pytest.mark.ranks(2)
def test_with_no_place_ready_a_sharded_tensor_comes_back_sharded(tmp_path):
    x = torch.randn(3, 4)
    shardplug.save(
        {"cut": cut(x, chunks(1)), "owned": cut(x, chunks(0, [1])), "plain": x}, tmp_path
    )
    state = shardplug.load({"cut": None, "owned": None, "plain": None}, tmp_path)
    assert [getattr(shardplug.layout_of(y), "dim", None) for y in state.values()] == [1, 0, None]
    assert all(same(y, x) for y in state.values())


@pytest.mark.ranks(4)
def test_replicas_in_subgroups(tmp_path):
    (pair, ranks), x = replicas(), torch.randn(6, 4)
    state = {"x": cut(x, chunks(0, ranks), pair), "plain": torch.ones(100)}
    # As one team, which stores each shard once; then as two, which take turns.
    for group in (None, pair):
        shardplug.save(state, tmp_path, process_group=group)
        blank = shardplug.zeros(chunks(1, ranks), 6, 4, process_group=pair)
        assert same(shardplug.load({"x": blank}, tmp_path, process_group=group)["x"], x)
        dist.barrier()
        assert len(manifest_of(tmp_path)["tensors"]["x"]["pieces"]) == 2
        assert strays(tmp_path) == []
        dist.barrier()

    with pytest.raises(MismatchError, match="'x' on rank 2 differ from those on rank 0"):
        shardplug.save({"x": state["x"] + ranks[0]}, tmp_path)
    with pytest.raises(MismatchError, match="replicas are cut differently"):
        shardplug.save({"x": cut(x, chunks(ranks[0] // 2, ranks), pair)}, tmp_path)
    with pytest.raises(ValueError, match="'x': some of its shards are on ranks outside"):
        shardplug.save({"x": cut(x)}, tmp_path, pair)


@pytest.mark.ranks(2)
def test_each_rank_writes_its_own_shards_and_a_share_of_the_rest(tmp_path):
    x = torch.randn(4, 3)
    shardplug.save({"x": cut(x), "plain": [torch.randn(50) for _ in range(4)]}, tmp_path)
    rank = dist.get_rank()
    with safe_open(shard_files(tmp_path)[rank], "pt") as file:
        assert len(file.keys()) == 3
        assert torch.equal(file.get_tensor(f"x@{2 * rank},0"), x.chunk(2)[rank])


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_blocks_and_a_few_at_a_time(tmp_path, monkeypatch):
    x = torch.randn(2**12, 2**10)
    shardplug.save({"x": x}, tmp_path)
    sizes, read = [], _reader.Reader._next
    monkeypatch.setattr(_reader.Reader, "_next", lambda *a: (sizes.append(a[2]), read(*a))[1])
    loaded = shardplug.load({"x": shardplug.zeros(chunks(), x.shape)}, tmp_path)["x"]
    assert torch.equal(loaded.local_tensor(), x.chunk(2)[dist.get_rank()])
    assert max(sizes) <= x.nbytes // 4
    assert sum(sizes) < 1.01 * x.nbytes  # its half, once to check and once to copy


def test_the_parts_of_a_box_are_its_elements_in_order():
    generator = random.Random(0)
    for _ in range(300):
        shape = [generator.randint(1, 5) for _ in range(generator.randint(0, 4))]
        starts = [generator.randrange(size) for size in shape]
        sizes = [generator.randint(1, n - at) for n, at in zip(shape, starts, strict=True)]
        whole, box, limit = Box.whole(shape), Box(starts, sizes), generator.randint(1, 30)
        numbers = torch.arange(math.prod(shape)).view(shape)
        parts = [part.of(numbers).flatten().tolist() for part in _boxes.parts(box, whole, limit)]
        assert list(itertools.chain(*parts)) == box.of(numbers).flatten().tolist()
        assert all(part[-1] - part[0] < limit for part in parts)
