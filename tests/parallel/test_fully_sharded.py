"""Fully sharded models give the dense values and gradients, whatever their forward does."""

import copy
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.sharding.helpers import assert_close, assert_same_state
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardplug
from shardplug import ShardedTensor, full_tensor, layout_of
from shardplug_parallel import FullySharded

pytestmark = pytest.mark.ranks(3)


class Block(nn.Module):
    def __init__(self, hidden=7):
        super().__init__()
        self.up, self.down = nn.Linear(5, hidden), nn.Linear(hidden, 5)
        self.scale = nn.Parameter(torch.rand(5))
        self.gain = nn.Parameter(torch.rand(1))  # smaller than the axis
        self.run = Block.body

    def body(self, x):
        return x + self.down(self.up(x).tanh()) * (1 + self.scale).exp() * self.gain

    def forward(self, x):
        return self.run(self, x)


class Net(nn.Module):
    def __init__(self, hidden=7):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(3))
        self.head = nn.Linear(5, 11)
        self.run = Net.body

    def body(self, ids, call=lambda block, x: block(x), order=(0, 1, 2)):
        x = self.embed(ids)
        for at in order:
            x = call(self.blocks[at], x)
        return self.head(x)

    def forward(self, ids, **options):
        return self.run(self, ids, **options)


def net(hidden=7, block=Block.body, run=Net.body):
    torch.manual_seed(0)
    model = Net(hidden)
    model.run = run
    for each in model.blocks:
        each.run = block
    return model


def stored(dense, overlaps=True, **options):
    """By default it gathers ahead, even on a machine with no spare cores."""
    group = shardplug.group_of()
    with mock.patch.object(group.transport, "overlaps", overlaps):
        return pair(dense, data=group.size, fully_shard=True, **options)


def loss_of(model, batch=4, **options):
    ids = torch.randint(11, (batch, 3))
    return F.cross_entropy(model(ids, **options).flatten(0, 1), ids.flatten())


def train(model, batch=4, **options):
    """Two steps, since the second gathers ahead in the order that the first has shown."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(loss_of(model, batch, **options))
        losses[-1].backward()
        optimizer.step()
    return losses


def collectives_in(work):
    with shardplug.count_collectives() as count:
        work()
    return count.kinds.get("all_gather", 0), count.kinds.get("reduce_scatter", 0)


@pytest.mark.parametrize(("batch", "hidden"), [(4, 7), (1, 7), (2, 2**15 + 1)])
@pytest.mark.parametrize("overlaps", [False, True])
def test_training_matches_dense(batch, hidden, overlaps):
    model, dense = stored(net(hidden).double(), overlaps)
    assert_runs_alike(partial(train, batch=batch), model, dense)
    assert all(layout_of(x).roles == {shardplug.group_of(): "storage"} for x in model.parameters())
    assert model.blocks[0].up.weight.grad.local_tensor().numel() <= 2 * hidden


def test_a_layer_takes_two_gathers_and_one_reduce_scatter():
    model, _ = stored(net())
    ids = torch.zeros(3, 2, dtype=torch.long)
    # The backward pass of the embedding has no use for its table.
    assert collectives_in(lambda: model(ids).sum().backward()) == (5 + 4, 5)
    with torch.no_grad():
        assert collectives_in(lambda: model(ids)) == (5, 0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_collectives_run_a_layer_ahead_if_they_can_overlap(overlaps):
    forward, backward, finished = [], [], []

    def block(self, x):
        forward.append(count.kinds["all_gather"])
        hidden = self.up(x)
        hidden.register_hook(lambda _: backward.append(count.kinds["all_gather"] - 5))
        hidden.register_hook(lambda _: finished.append(model.head.weight.grad is not None))
        return self.down(hidden)

    model, _ = stored(net(block=block), overlaps)
    with shardplug.count_collectives() as count:
        loss_of(model).backward()
    assert forward == ([3, 4, 5] if overlaps else [2, 3, 4])
    assert backward == ([3, 4, 4] if overlaps else [2, 3, 4])
    assert finished == [not overlaps, True, True]


@pytest.mark.parametrize("frozen", [False, True])
def test_gathered_parameters_are_freed_after_each_use(frozen):
    storages, alive = [], []

    def block(self, x):
        storages.append(weakref.ref(self.up.weight.untyped_storage()))
        alive.append(sum(each() is not None for each in storages))
        return self.body(x)

    model, _ = stored(net(block=block))
    model.blocks.requires_grad_(not frozen)
    loss = loss_of(model)
    assert alive == [1, 1, 1] and not any(each() for each in storages)
    loss.backward()


def test_accumulation_clipping_and_no_sync():
    def program(model):
        with getattr(model, "no_sync", torch.enable_grad)():
            loss_of(model).backward()
        (loss_of(model, 2) + loss_of(model, 5)).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    assert_runs_alike(program, *stored(net()))


@pytest.mark.parametrize("order", [(0, 0, 2), (2, 1, 0, 1), ()])
def test_layers_that_repeat_or_are_skipped(order):
    def program(model):
        return [*train(model), *train(model, order=order)]

    assert_runs_alike(program, *stored(net()))


def test_tied_frozen_unused_and_scalar_parameters():
    dense = net(block=lambda self, x: self.body(x) * self.scalar)
    dense.head.weight = dense.embed.weight
    dense.blocks[1].up = dense.blocks[0].up
    dense.blocks[2].requires_grad_(False)
    dense.blocks[0].down.bias.requires_grad_(False)
    for block in dense.blocks:
        block.unused, block.scalar = nn.Parameter(torch.ones(4)), nn.Parameter(torch.tensor(0.5))
    model, _ = stored(dense)
    assert model.head.weight is model.embed.weight
    model.blocks[0].unused.register_hook(torch.neg)
    assert_runs_alike(train, model, dense)


def test_a_parameter_in_work_that_is_split_and_in_work_that_every_rank_repeats():
    def block(self, x):
        return self.body(x) + self.up.weight.square().mean() + x @ self.down.weight[:, :5].t()

    assert_runs_alike(train, *stored(net(block=block)))


def test_parameters_outside_their_layers():
    def run(self, ids):
        x = self.blocks[1].up(self.blocks[0](self.embed(ids)))[..., :5]
        return F.linear(x, self.embed.weight) + self.blocks[2].scale.sum()

    def program(model):
        return [*train(model), model.blocks[0](torch.ones(2, 5)), model.forward(torch.arange(4))]

    assert_runs_alike(program, *stored(net(run=run)))


def test_a_layer_may_hand_out_its_weights_and_other_results():
    def block(self, x):
        out = self.body(x)
        self.kept = self.scale, self.down(self.up(x)).square().mean()
        return out

    def program(model):
        out = model(torch.arange(8).view(4, 2))
        loss = sum((out[..., :5] * each.kept[0]).mean() + each.kept[1] for each in model.blocks)
        loss.backward(retain_graph=True)
        model.blocks[1].kept[1].backward()
        return loss

    assert_runs_alike(program, *stored(net(block=block)))


def test_a_layer_may_keep_views_of_its_weights_between_steps():
    def block(self, x):
        self.kept = getattr(self, "kept", None) or [self.scale, self.down.weight.detach().t()]
        return self.body(x) * self.kept[0] + self.kept[1][0]

    assert_runs_alike(train, *stored(net(block=block)))


def _selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": _selective},
    ],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("where", ["around", "inside", "segment"])
# Torch 2.14 warns that what selective checkpointing keeps does not pass through a layer's hooks.
@pytest.mark.filterwarnings("ignore:A saved_tensors_hooks context")
def test_activation_checkpointing(where, options):
    again = partial(checkpoint, **options)

    def segment(self, ids):
        return self.head(again(lambda x: self.blocks[1](self.blocks[0](x)), self.embed(ids)))

    dense = {
        "around": net(run=partial(Net.body, call=again)),
        "inside": net(block=lambda self, x: again(self.body, x) * self.scale),
        "segment": net(run=segment),
    }[where]
    model, _ = stored(dense)
    assert_runs_alike(train, model, dense)
    if where == "around":
        assert collectives_in(lambda: loss_of(model).backward()) == (5 + 4, 5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hugging_face_layers_checkpoint_sends_nothing_more(reentrant):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 18, "num_hidden_layers": 3}
    dense = LlamaForCausalLM(LlamaConfig(vocab_size=11, num_attention_heads=2, **sizes))
    model, ids = stored(dense)[0], torch.arange(8).view(4, 2)

    def step(model):
        with shardplug.count_collectives() as count:
            model(ids, labels=ids, use_cache=False).loss.backward()
        return count.kinds

    without = step(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, model, dense):
        each.zero_grad()
        step(each)
    for x, expected in zip(model.parameters(), dense.parameters(), strict=True):
        assert_close(x.grad, expected.grad)
    assert step(model) == without


def test_autograd_grad_and_second_derivatives():
    def program(model):
        parameters = list(model.parameters())
        first = torch.autograd.grad(loss_of(model), parameters[1:4])
        assert all(x.grad is None for x in parameters)
        grads = torch.autograd.grad(loss_of(model), parameters, create_graph=True)
        sum(x.square().sum() for x in grads).backward()
        return [*first, *grads]

    assert_runs_alike(program, *stored(net()))


def test_a_layer_may_take_gradients_in_its_own_forward():
    def block(self, x):
        with torch.enable_grad():
            self.up.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            (grad,) = torch.autograd.grad(self.body(x.detach()).sum(), self.down.weight)
        return self.body(x) + grad.mean()

    def program(model):
        with torch.no_grad():
            first = loss_of(model)
        loss_of(model).backward()
        return first

    assert_runs_alike(program, *stored(net(block=block)))


def test_writes_to_parameters_in_forward_are_kept():
    def block(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        self.scale.data = self.scale.data * 0.9
        with torch.no_grad():
            self.gain.add_(0.1)
            list(self.down.parameters())[1].mul_(0.5)
        return self.body(x)

    def call(block, x):
        block.down.weight.data.mul_(0.9)  # after the gather for this block has started
        return block(x)

    assert_runs_alike(partial(train, call=call), *stored(net(block=block)))


@pytest.mark.parametrize("what", ["parameter", "activation"])
def test_a_write_to_what_autograd_saved_raises(what):
    def block(self, x):
        return self.body(x).exp().mul_(2) if what == "activation" else self.body(x)

    for model in stored(net(block=block)):
        loss = loss_of(model)
        with torch.no_grad():
            model.blocks[1].up.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model.zero_grad()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("backward", [False, True])
def test_training_goes_on_after_an_error(error, backward):
    def fail(*_):
        raise error

    def program(model):
        model.blocks[1].run = (
            (lambda self, x: (y := self.up(x), y.register_hook(fail), self.down(y))[2])
            if backward
            else fail
        )
        with pytest.raises(error):
            loss_of(model).backward()
        assert model.blocks[1].up.weight is next(model.blocks[1].up.parameters())
        model.blocks[1].run = Block.body
        return train(model)

    assert_runs_alike(program, *stored(net()))
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_narrow_gather_equals_the_model_with_cast_parameters(reentrant):
    def run(self, ids):
        again = partial(checkpoint, use_reentrant=reentrant)
        logits = self.body(ids) if reentrant is None else self.body(ids, again)
        return logits + F.linear(logits[..., :5], self.embed.weight)

    # The ranks' terms are rounded apart, which float32 keeps within a tolerance that tests much.
    model, dense = stored(net(run=run).double(), gather_dtype=torch.float32)
    ids, narrow = torch.arange(8).view(4, 2), copy.deepcopy(dense).float()
    out, expected = model(ids), narrow(ids)
    assert out.dtype is torch.float32
    assert_close(out, expected)
    for each in (out, expected):
        each.sin().sum().backward()
    for x, y in zip(model.parameters(), narrow.parameters(), strict=True):
        assert_close(x.grad, y.grad.double())
    assert_same_state(model, dense)


def test_a_gather_in_bfloat16_sends_half_the_bytes():
    sent, ids = [], torch.arange(9).view(3, 3)
    for dtype in (None, torch.bfloat16):
        model, dense = stored(net(), gather_dtype=dtype)
        with shardplug.count_collectives() as count, torch.inference_mode():
            out = model(ids)
        sent.append(count.bytes)
    assert sent[0] == 2 * sent[1]
    torch.testing.assert_close(full_tensor(out), dense.bfloat16()(ids).detach())


def test_torchs_own_layers():
    torch.manual_seed(0)
    dense = nn.ModuleDict(
        {
            "conv": nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
            "encoder": nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
            "extra": nn.ParameterList([torch.rand(1, 4, 6)]),
        }
    )
    dense.__class__ = type(
        "Root",
        (nn.ModuleDict,),
        {"forward": lambda self, x: self.encoder(self.conv(x) + self.extra[0])},
    )

    def program(model):
        model(x := torch.randn(5, 4, 6)).sin().sum().backward()
        with torch.no_grad():
            return model.eval()(x)

    assert_runs_alike(program, *stored(dense))


def test_a_copy_and_a_model_with_new_parameters_still_work():
    model, dense = stored(net())
    assert_runs_alike(train, model, dense)

    def program(model):
        state = {name: x * 0.5 for name, x in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        model.head.bias = nn.Parameter(torch.zeros(11))
        return train(model.double())

    twin = copy.deepcopy(model)
    assert_runs_alike(program, twin, copy.deepcopy(dense))
    assert collectives_in(lambda: loss_of(twin).backward()) == (5 + 4, 5)
    assert_runs_alike(train, model, dense)


def test_wrong_arguments_change_nothing():
    model = net()
    with pytest.raises(TypeError, match="gather_dtype must be a floating-point"):
        shardplug.parallelize(model, data=3, fully_shard=True, gather_dtype=torch.int8)
    with pytest.raises(ValueError, match="needs fully_shard"):
        shardplug.parallelize(model, data=3, gather_dtype=torch.bfloat16)
    assert not any(isinstance(x, ShardedTensor) for x in model.parameters())
    FullySharded().shard(model)
    with pytest.raises(ValueError, match="already fully sharded"):
        FullySharded().shard(model)
    assert_runs_alike(train, model, net())


class Assorted(nn.Module):
    """Layers that keep, compute or write their weights."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4, padding_idx=0, max_norm=1.0)
        self.recurrent = nn.LSTM(4, 5, batch_first=True)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(5, 11))

    def forward(self, ids):
        return self.head(self.recurrent(self.embed(ids))[0])


@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_layers_that_keep_compute_or_write_their_weights():
    torch.manual_seed(0)
    assert_runs_alike(train, *stored(Assorted()))


def test_a_gathered_parameter_has_the_stored_ones_attributes():
    def block(self, x):
        self.scale.calls = getattr(self.scale, "calls", 0) + 1
        return self.body(x) / self.scale.calls

    assert_runs_alike(train, *stored(net(block=block)))


def test_unfreezing_a_gathered_parameter_raises():
    model, _ = stored(net(block=lambda self, x: x * self.scale.requires_grad_()))
    with pytest.raises(RuntimeError, match="unfroze a fully sharded parameter"):
        loss_of(model.requires_grad_(False))
