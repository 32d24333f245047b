"""`compile_module` gives the dense values and gradients, on its first call and on compiled ones."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.external_utils import call_hook
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import shardplug
from shardplug import (
    ChunkShardingSpec,
    ShardingPlan,
    compile_module,
    full_tensor,
    rules,
    shard_module,
)
from shardplug.errors import AliasError, FallbackWarning, UnsupportedOpError
from shardplug.testing import assert_equals_dense

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])
LAST = torch.channels_last


class Block(nn.Module):
    """An MLP with a residual, or any function of its layers."""

    def __init__(self, body=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 5), nn.Linear(5, 4)
        self.batch_norm = nn.BatchNorm1d(4)
        self.body, self.rank = body, shardplug.group_of().rank

    def forward(self, x):
        if self.body:
            return self.body(self, x)
        h = F.gelu(self.up(self.norm(x)))
        return x + self.down(h / h.shape[-1])


def blocks(body=None, ranks=(0, 1), **options):
    """A dense block, and a sharded and compiled copy."""
    torch.compiler.reset()
    dense = Block(body).double()
    rows, columns = (ChunkShardingSpec(dim, ranks) for dim in (0, 1))
    sharded = shard_module(
        copy.deepcopy(dense), ShardingPlan({"up.*": rows, "down.weight": columns})
    )
    return dense, compile_module(sharded, **{"backend": "aot_eager"} | options)


def assert_trains_alike(dense, sharded, *shape, call=lambda model, x: model(x)):
    for _ in range(3):
        x, results = torch.randn(shape or (3, 4)).double(), []
        for model in (dense, sharded):
            with torch.random.fork_rng():
                out = call(model, given := x.clone().requires_grad_())
                state = torch.get_rng_state()
            out.pow(2).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            grads = given.grad, *(p.grad for p in model.parameters())
            values = out, state, *grads, *model.parameters(), *model.buffers()
            results.append([value if value is None else full_tensor(value) for value in values])
            model.zero_grad()
        torch.testing.assert_close(results[1], results[0])


def keeping(graphs):
    """A backend that keeps the names of the ops in each forward and backward graph."""

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=keep, bw_compiler=keep)


@pytest.mark.ranks(1, 2, 3)
def test_an_mlp_is_one_graph_of_local_ops(world_size):
    graphs = []
    dense, sharded = blocks(ranks=range(world_size), backend=keeping(graphs), fullgraph=True)
    assert_trains_alike(dense, sharded)
    assert [graph.count("shardplug.all_reduce") for graph in graphs] == [1, 1]


@pytest.mark.ranks(2)
def test_decoder_layers_share_one_graph_with_two_all_reduces_each_way():
    torch.compiler.reset()
    sizes = {"hidden_size": 24, "intermediate_size": 17, "vocab_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=3)
    dense, graphs = transformers.LlamaModel(config).double(), []
    sharded = copy.deepcopy(dense)
    heads, backend = [0, 0, 1], keeping(graphs)
    plan = {
        f"layers.*.self_attn.{name}_proj.weight": ChunkShardingSpec(int(name == "o"), heads)
        for name in "qkvo"
    }
    plan |= {f"layers.*.mlp.{name}_proj.weight": ROWS for name in ("gate", "up")}
    shard_module(sharded, ShardingPlan(plan | {"layers.*.mlp.down_proj.weight": COLUMNS}))
    for layer in sharded.layers:
        compile_module(layer, backend=backend, fullgraph=True)

    def call(model, x):
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    assert_trains_alike(dense, sharded, 2, 5, 24, call=call)
    assert [graph.count("shardplug.all_reduce") for graph in graphs] == [2, 2]


def written_between(block, x):
    x = x * 2
    first = block.up(x)
    x.sin_()
    with torch.no_grad():
        fixed = block.up(x)
    return block.down(F.relu(first.detach() + block.up(x), inplace=True) * fixed)


def in_autocast(block, x):
    with torch.autocast("cpu"):
        return block.up(x).softmax(-1)


def in_half_precision(block, x):
    return block.down((block.up(x) * 4).round().half().double() + block.up(x))


def masked_write(block, x):
    h = block.up(x)
    h[:, torch.tensor([4, 0])] = x[:, :2]
    return h


WHOLE = {
    "a sharded result": lambda block, x: block.up(x).t().sin(),
    "parts": lambda block, x: torch.cat([1 - part for part in block.up(x).chunk(3)[::-1]]),
    "an unused sum": lambda block, x: (block.down(block.up(x)), block.up(x))[1],
    "nothing to do": lambda block, x: F.dropout(block.up(x).double().contiguous(), training=False),
    "strides": lambda block, x: block.up(x) * block.up.weight.stride(0),
    "a gradient": lambda block, x: block.up(x) * (block.up.weight.grad is None),
    "writes": written_between,
    "casts": in_half_precision,
    "a move": lambda block, x: block.down(block.up(x).softmax(-1).cumsum(-1)),
    "a reduction": lambda block, x: block.up(x) - block.up(x).max(-1, keepdim=True).values,
    "dropout": lambda block, x: block.down(F.dropout(block.up(F.dropout(x)))),
    "a plain operand that is cut": lambda block, x: block.up(x) + F.pad(x, (0, 1)),
    "a region": in_autocast,
    "a view that had to be a copy": lambda block, x: block.up(x).view(5, 3).sin(),
    "a write that needs a move": lambda block, x: block.up(x).add_(F.pad(x, (0, 1))),
    "an indexed write": masked_write,
    "an empty shard": lambda block, x: F.dropout(block.up(x)[:, :2]).exp() * torch.rand(2),
    "a transposed weight": lambda block, x: x @ block.up.weight.T,
    "a memory format": lambda block, x: block.up(x)[None, None].clone(memory_format=LAST),
    "a gather": lambda block, x: full_tensor(block.up(x)).sin(),
    "batch norm": lambda block, x: block.batch_norm(block.down(block.up(x))),
}
EAGER = {
    "writes an input": lambda block, x: block.up(x) + block.up.bias.detach().mul_(0.5),
    "a view of an input": lambda block, x: block.up.weight[:, :2],
    "returns a view that had to be a copy": lambda block, x: block.up(x).view(5, 3),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WHOLE)
def test_calls_that_compile_whole(name):
    assert_trains_alike(*blocks(WHOLE[name], fullgraph=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("why", EAGER)
def test_calls_that_stay_eager(why):
    with pytest.warns(FallbackWarning, match=why) as warned:
        assert_trains_alike(*blocks(EAGER[why]))
    assert [each.category for each in warned].count(FallbackWarning) == 1
    with pytest.raises(UnsupportedOpError, match=why):
        blocks(EAGER[why], fullgraph=True)[1](torch.ones(3, 4).double())


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_sharded_arguments_in_any_layout():
    class Product(nn.Module):
        def forward(self, x, y):
            return (x.exp() @ y.t()).tanh() * x.shape[0]

    product = compile_module(Product(), backend="eager")

    def twice(x, y):
        return (product(x, y), product(x, y))[1] if shardplug.layout_of(x) else Product()(x, y)

    torch.compiler.reset()
    assert_equals_dense(twice, torch.randn(4, 5), torch.randn(2, 5), limit=16)


@torch.library.custom_op("compiled::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


project.register_fake(lambda x, weight: x @ weight.T)


@pytest.mark.ranks(2)
def test_a_plugins_rule_is_compiled_too():
    shardplug.register_plugin(SimpleNamespace(op=rules.einsum(project, "bi,oi->bo")), "projecting")
    dense, sharded = blocks(
        lambda block, x: project(block.up(x), block.down.weight), fullgraph=True
    )
    with torch.inference_mode():
        for x in torch.randn(3, 2, 4).double():
            torch.testing.assert_close(sharded(x), dense(x))


@pytest.mark.ranks(2)
def test_copies_new_layouts_and_new_shapes():
    dense, sharded = blocks()
    assert_trains_alike(copy.deepcopy(dense), copy.deepcopy(sharded))
    assert_trains_alike(dense, sharded)
    sharded.up.weight.reshard(COLUMNS)
    assert_trains_alike(dense, sharded, 2, 1, 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("selective", [False, True])
def test_a_checkpoint_around_the_first_call(selective):
    def body(block, x):
        block.calls += 1
        return block.down(block.up(x + torch.rand_like(x)).sin())

    def contexts():
        kept = [torch.ops.aten.addmm.default]
        return create_selective_checkpoint_contexts(kept) if selective else noop_context_fn()

    def call(model, x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts, early_stop=False)

    dense, sharded = blocks(body, fullgraph=True)
    dense.calls, sharded.calls = torch.zeros(()), torch.zeros(())
    assert_trains_alike(dense, sharded, call=call)
    assert sharded.calls == dense.calls


@pytest.mark.ranks(2)
def test_a_hook_that_a_submodule_gets_later_runs():
    models = blocks(lambda block, x: block.up(x), backend="eager", fullgraph=True)
    assert_trains_alike(*models)
    for model in models:
        model.up.register_forward_hook(lambda module, args, out: out * 2)
    assert_trains_alike(*models)


@pytest.mark.ranks(2)
def test_writes_to_a_container_of_shards_reach_the_caller():
    def call(model, x):
        cache = [model.up(x)]
        model((x.sin(), cache))
        return torch.cat(cache)

    def body(block, given):
        given[1].append(block.up(given[0]) + given[1][0])

    assert_trains_alike(*blocks(body, backend="eager", fullgraph=True), call=call)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*found no compiled frames")  # only torch 2.12 warns of this
def test_with_the_compiler_off_it_runs_eagerly():
    graphs = []
    dense, sharded = blocks(backend=keeping(graphs))
    with torch.compiler.set_stance("force_eager"):
        assert_trains_alike(dense, sharded)
    assert graphs == []


@pytest.mark.ranks(2)
def test_a_stand_in_never_passes_for_a_value():
    def keep(block, x):
        block.kept = [block.up.weight]
        return block.up(x)

    def hook(block, x):
        block.up.weight.register_hook(torch.neg)
        return block.up(x)

    x = torch.ones(3, 4).double()
    sharded = blocks(keep)[1]
    sharded(x)
    with pytest.raises(RuntimeError, match="only a stand-in"):
        sharded.kept[0].sum()
    sharded = blocks(hook)[1]
    with pytest.raises(RuntimeError, match="cannot hook"):
        sharded(x)
    assert isinstance(sharded.up.weight, shardplug.ShardedTensor)


UNTRACEABLE = {
    "a branch on data": lambda block, x: block.up(x) if block.up(x).sum() > 0 else x,
    "a shardplug call": lambda block, x: shardplug.unshard(block.up(x)),
    "one rank only": lambda block, x: block.up(x if block.rank else shardplug.unshard(x)),
    "a subgraph": lambda block, x: checkpoint(block.up, x, use_reentrant=False),
    "a number from data": lambda block, x: block.up(x) * x.sum().item(),
    "a shape from data": lambda block, x: block.up(x[x[:, 0] > x[:, 0].mean()]),
    "the data attribute": lambda block, x: block.up(x) * block.up.bias.data.sum(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_code_that_torch_cannot_trace_stays_eager(name):
    with pytest.warns(FallbackWarning, match="Block eager: torch cannot trace it") as warned:
        assert_trains_alike(*blocks(UNTRACEABLE[name]))
    assert [each.category for each in warned].count(FallbackWarning) == 1
    with pytest.raises((torch._dynamo.exc.TorchDynamoException, UnsupportedOpError)):
        blocks(UNTRACEABLE[name], fullgraph=True)[1](torch.ones(3, 4).double())


@pytest.mark.ranks(2)
def test_a_transposed_weight_as_the_result_stays_eager():
    with pytest.warns(FallbackWarning, match="Block eager"):  # the reason depends on the torch
        assert_trains_alike(*blocks(lambda block, x: block.up.weight.T))


@pytest.mark.ranks(2)
def test_a_bad_call_raises_the_eager_error_and_the_module_stays_compiled():
    graphs = []
    dense, sharded = blocks(lambda block, x: block.up(x), backend=keeping(graphs))
    with pytest.raises(RuntimeError, match="do not fit together"):
        sharded(torch.ones(3, 5).double())
    assert_trains_alike(dense, sharded)
    assert len(graphs) == 2


@pytest.mark.ranks(2)
def test_an_error_inside_a_region_ends_the_region():
    def body(block, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return block.up(block.norm.weight[index])

    with pytest.raises(IndexError):
        blocks(body)[1](torch.tensor([0, 1, 2, 9]))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.ranks(2)
def test_bad_arguments_change_nothing():
    module = Block()
    with pytest.raises(TypeError, match=r"nn\.Module"):
        compile_module(torch.sin)
    with pytest.raises(ValueError, match="fixed shapes"):
        compile_module(module, dynamic=True)
    with pytest.raises(RuntimeError, match="Invalid backend"):
        compile_module(module, backend="inducter")
    assert "forward" not in vars(module)


def stack(count=3, **options):
    """Blocks in a row, each with enough ops to be cut out as a layer."""

    def body(block, x):
        for _ in range(3):
            x = x + block.down(F.gelu(block.up(block.norm(x)))) / 2
        return x

    torch.compiler.reset()
    dense = nn.Sequential(nn.Linear(4, 4), *(Block(body) for _ in range(count))).double()
    plan = {f"{at}.up.*": ROWS for at in range(1, count + 1)}
    plan |= {f"{at}.down.weight": COLUMNS for at in range(1, count + 1)}
    sharded = shard_module(copy.deepcopy(dense), ShardingPlan(plan))
    return dense, compile_module(sharded, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.ranks(2)
def test_layers_share_their_code_only_while_their_layouts_are_equal():
    graphs = []
    dense, sharded = stack(backend=keeping(graphs))
    assert_trains_alike(dense, sharded)
    assert [graph.count("shardplug.all_reduce") for graph in graphs] == [0, 0, 3, 3]
    sharded[2].up.weight.reshard(COLUMNS)
    assert_trains_alike(dense, sharded)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_region_around_several_layers(region):
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.first, self.layers = inner[0], inner[1:]

        def forward(self, x):
            with region():
                y = self.layers(x)
            return self.layers[0](self.first(x) + y)

    dense, sharded = map(Outer, stack())
    assert_trains_alike(dense, compile_module(sharded, backend="aot_eager", fullgraph=True))
    assert torch.is_grad_enabled()


@pytest.mark.ranks(2)
def test_the_first_call_counts_as_one():
    _, sharded = blocks()
    for _ in range(2):
        with shardplug.count_collectives() as count:
            sharded(torch.ones(3, 4).double()).sum().backward()
        assert count.kinds == {"all_reduce": 2}


@pytest.mark.ranks(2)
def test_inputs_that_share_memory_in_the_first_call_only():
    dense, sharded = blocks(lambda block, given: block.up(given[0] - 2 * given[1]), fullgraph=True)
    x, y = torch.randn(2, 3, 4).double()
    for given in ([x, x.view_as(x)], [x, y]):
        torch.testing.assert_close(full_tensor(sharded(given)), dense(given))


@pytest.mark.ranks(2)
def test_a_shard_with_other_strides_under_the_same_layout():
    _, sharded = blocks(lambda block, x: x.mul_(2).flatten(), fullgraph=True)
    layout, whole = shardplug.layout_of(shardplug.ones(ROWS, 4, 3)), torch.randn(4, 3)
    wide = torch.zeros(2, 9)[:, :3].copy_(shardplug.to_local(whole, layout))
    for x in (shardplug.reshard(whole, layout), rules.View(layout, torch.Tensor.detach)(wide)):
        torch.testing.assert_close(full_tensor(sharded(x)), whole.flatten() * 2)
        torch.testing.assert_close(full_tensor(x), whole * 2)


@pytest.mark.ranks(2)
def test_a_compiled_write_reaches_a_guarded_copy():
    _, sharded = blocks(lambda block, x: x.mul_(2).sum(), fullgraph=True)
    with torch.inference_mode():
        x = shardplug.ones(COLUMNS, 3, 5)
        sharded(x)
        guarded = x.view(5, 3)
        sharded(x)
        with pytest.raises(AliasError):
            guarded.sum()


@pytest.mark.ranks(2)
def test_shapes_past_the_limit_run_eagerly_and_the_others_stay_compiled():
    dense, sharded = blocks(backend="eager")
    limit = torch._dynamo.config.patch(recompile_limit=2)
    with limit, pytest.warns(FallbackWarning, match="recompile_limit") as warned:
        for rows in (1, 2, 3, 4, 3):
            assert_trains_alike(dense, sharded, rows, 4)
    assert [each.category for each in warned].count(FallbackWarning) == 1
    assert "Recorded" in sharded(torch.ones(2, 4).double().requires_grad_()).grad_fn.name()


@pytest.mark.ranks(2)
def test_a_stand_in_that_is_read_while_tracing():
    @torch.compiler.assume_constant_result
    def peek(block):
        return block.up.weight.abs().sum().item()

    with pytest.warns(FallbackWarning, match="torch cannot trace it"):
        assert_trains_alike(*blocks(lambda block, x: block.up(x) * peek(block)))


@pytest.mark.ranks(2)
def test_a_kept_stand_in_does_not_stand_for_the_next_input():
    def body(block, x):
        previous, block.previous = getattr(block, "previous", None), x
        return x * 2 if previous is None else x + previous

    _, sharded = blocks(body)
    sharded(shardplug.ones(ROWS, 4))
    with pytest.raises(RuntimeError, match="only a stand-in"):
        sharded(shardplug.zeros(ROWS, 4))


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_loop_skips_the_guards_only_while_the_calls_are_alike(monkeypatch):
    def counting(block, x):
        block.calls = min(block.calls + 1, 3)
        return block.down(block.up(x)) * block.calls

    monkeypatch.setattr(Block, "forward", counting)  # a loop does not trust a `body`
    dense, sharded = blocks(fullgraph=True)
    dense.calls = sharded.calls = 0
    step, tracer, guarded = sharded.forward.in_a_loop(), sharded.forward._tracer, []
    call = tracer.call
    monkeypatch.setattr(tracer, "call", lambda *args: guarded.append(at) or call(*args))
    for at, rows in enumerate([2] * 7 + [3] * 4):
        x = torch.full((rows, 4), at).double()
        torch.testing.assert_close(step(x), dense(x))
    assert guarded == [0, 1, 2, 3, 4, 7, 8]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_hooked", [False, True])
@torch.no_grad()
def test_a_loop_notices_a_hooks_state_and_arguments_that_part(monkeypatch, is_hooked):
    monkeypatch.setattr(Block, "forward", lambda block, xs: block.down(block.up(xs[0])) + xs[1])
    dense, sharded = blocks(fullgraph=True)
    state, step = {"shift": 0}, sharded.forward.in_a_loop()
    for block in (dense, sharded) if is_hooked else ():
        block.up.register_forward_hook(lambda module, args, out: out + state["shift"])
    x, y = torch.randn(2, 3, 4).double()
    for at in range(6):
        state["shift"] = 5 * (at > 3)
        pair = x, y if at > 3 and not is_hooked else x
        torch.testing.assert_close(step(pair), dense(pair))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hidden_by", ["a decorator", "a partial", "compile_module"])
@torch.no_grad()
def test_a_loop_notices_the_state_of_a_function_that_a_library_wraps(hidden_by):
    state, both = {"shift": 0}, blocks(fullgraph=True)

    def shift(module, args, out):
        return out + state["shift"]

    for block in both:
        if hidden_by == "a decorator":
            block.up.register_forward_hook(torch.no_grad()(shift))
        elif hidden_by == "a partial":
            block.up.register_forward_hook(functools.partial(call_hook, shift))
        else:
            block.forward = lambda x, block=block: block.down(block.up(x)) + state["shift"]
    dense, sharded = both
    step = compile_module(sharded, backend="aot_eager", fullgraph=True).forward.in_a_loop()
    x = torch.randn(3, 4).double()
    for at in range(6):
        state["shift"] = 5 * (at > 3)
        torch.testing.assert_close(step(x), dense(x))


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_loop_that_does_not_settle_takes_few_snapshots(monkeypatch):
    from shardplug_compile import loop

    monkeypatch.setattr(Block, "forward", lambda block, x: block.down(block.up(x)) + block.cache)
    dense, sharded = blocks(fullgraph=True)
    step, snapshot, taken = sharded.forward.in_a_loop(), loop.Snapshot, []
    monkeypatch.setattr(loop, "Snapshot", lambda *args: taken.append(at) or snapshot(*args))
    x = torch.ones(2, 4).double()
    for at in range(40):
        if at < 26:  # as beam search does
            dense.cache = sharded.cache = x * at
        torch.testing.assert_close(step(x), dense(x))
    assert taken == [*range(8), 15, 23, 31, 32]
