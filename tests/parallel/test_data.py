"""A single-process loop gives the dense values under `parallelize(data=...)`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.sharding.helpers import assert_same_state, built_on
from tests.transformers import zoo
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplug
import shardplug_parallel
from shardplug import count_collectives


@pytest.fixture(params=[False, True], ids=["at once", "started"])
def overlapping(request, monkeypatch):
    """Which of the two a transport does by itself depends on the machine's cores."""
    monkeypatch.setattr(shardplug.group_of().transport, "overlaps", request.param)


def mlp(width=6):
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3)
    )


def backward(model, rows=5):
    loss = model(torch.randn(rows, 4)).square().mean()
    loss.backward()
    return loss


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [7, 2])
def test_a_loop_with_batch_norm_dropout_and_clipping(rows):
    dense = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout2d(0.2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(16, 5)),
    ).to(memory_format=torch.channels_last)

    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True), []
        for _ in range(3):
            optimizer.zero_grad()
            labels = torch.randint(5, (rows,))
            seen.append(F.cross_entropy(model(torch.randn(rows, 2, 6, 6)), labels))
            seen[-1].backward()
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
        return seen

    assert_runs_alike(train, *pair(dense))


@pytest.mark.ranks(3)
def test_all_ranks_take_the_first_ones_state():
    def build():
        norm = nn.BatchNorm1d(3)
        norm.running_mean.normal_()
        return nn.Sequential(nn.Linear(2, 3), norm)

    first = built_on(0, build)
    model = shardplug.parallelize(built_on(dist.get_rank(), build), data=3)
    assert_same_state(model, first)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(200)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_llama_with_tied_weights_and_padding(reentrant):
    model, dense = pair(zoo.build("llama", attention_dropout=0.1).train())
    for each in (model, dense) if reentrant is not None else ():
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    zoo.assert_trains_alike(model, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 5}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate(rows, options):
    ids, mask = torch.randint(3, zoo.VOCABULARY, (rows, 4)), torch.ones(rows, 4, dtype=torch.long)
    ids[-1, :2] = mask[-1, :2] = 0
    assert_runs_alike(
        lambda model: model.generate(ids, attention_mask=mask, max_new_tokens=5, **options),
        *pair(zoo.build("llama")),
    )


class Branches(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.frozen = nn.Linear(4, width).requires_grad_(False)
        self.branches = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x, route=(0,), reentrant=None):
        x = self.frozen(x)
        for step, at in enumerate(route):
            run = self.branches[at]
            x = (
                checkpoint(run, x, use_reentrant=reentrant)
                if step == 1 and reentrant is not None
                else run(x)
            )
            x = x.tanh()
        return x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("width", [6, 400], ids=["in buckets", "in place"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.usefixtures("overlapping")
def test_unused_frozen_and_reused_parameters(width, reentrant):
    def train(model):
        for route in [(0, 0, 0), (1, 0)]:
            loss = model(torch.randn(3, 4), route, reentrant).sum()
            (loss + model.branches[0].weight.square().sum()).backward()

    assert_runs_alike(train, *pair(Branches(width)))


@pytest.mark.ranks(2)
def test_small_gradients_share_an_all_reduce_and_a_tied_one_is_sent_once():
    layers = [nn.Linear(4, 4) for _ in range(40)]
    model, dense = pair(nn.Sequential(*layers, layers[0]))
    loss = model(torch.randn(3, 4)).sum().clone()
    with count_collectives() as count:
        loss.backward()
    assert (count.calls, count.bytes) == (1, sum(x.nbytes for x in dense.parameters()))


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("overlapping")
def test_a_sum_starts_while_backward_goes_on():
    model, _ = pair(mlp(400))
    sent = []
    model[1].register_full_backward_hook(lambda *_: sent.append(count.bytes))
    loss = model(torch.randn(3, 4)).sum().clone()
    with count_collectives() as count:
        loss.backward()
    assert model[2].weight.nbytes <= sent[0] < count.bytes


@pytest.mark.ranks(2)
def test_a_gradient_that_other_nodes_share_is_not_summed_in_place():
    group = shardplug.group_of()
    first, second = (nn.Parameter(torch.zeros(400, 400)) for _ in range(2))
    shardplug.collectives.bucket_gradients(nn.ParameterList([first, second]))
    seed = torch.full((400, 400), 1.0 + group.rank)
    (shardplug.replicated(first, group) + shardplug.replicated(second, group)).backward(seed)
    assert seed.eq(1 + group.rank).all() and first.grad.eq(3).all() and second.grad.eq(3).all()


@pytest.mark.ranks(2)
def test_autograd_grad_double_backward_hooks_and_a_kept_graph():
    def program(model):
        x, seen = torch.randn(5, 4, requires_grad=True), []
        model[0].weight.register_hook(lambda grad: seen.append(grad.clone()) or 2 * grad)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        loss, parameters = model(x).square().sum(), list(model.parameters())
        grads = torch.autograd.grad(loss, [x, *parameters], retain_graph=True)
        assert all(p.grad is None for p in parameters)
        loss.backward(inputs=parameters[2:3], retain_graph=True)
        first = torch.autograd.grad(loss, [x, *parameters], create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        return [*grads, x.grad, seen[0], sum(each.sum() for each in seen)]

    assert_runs_alike(program, *pair(mlp()))


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("overlapping")
def test_backward_works_again_after_an_error_in_it():
    model, dense = pair(mlp(400))
    hook = model[1].register_full_backward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(model)
    hook.remove()
    model.zero_grad()
    assert_runs_alike(backward, model, dense)


@pytest.mark.ranks(2)
def test_nothing_keeps_a_gradient_or_a_model_alive():
    model, _ = pair(mlp(400))
    loss = backward(model)
    grad = weakref.ref(model[2].weight.grad.untyped_storage())
    model.zero_grad()
    assert grad() is None
    weight = weakref.ref(model[2].weight.untyped_storage())
    del model, loss
    gc.collect()
    assert weight() is None


@pytest.mark.ranks(2)
def test_a_use_that_reaches_the_loss_on_only_one_rank():
    group, (a, b) = shardplug.group_of(), (both := nn.ParameterList(torch.ones(2, 3).unbind()))
    shardplug.collectives.bucket_gradients(both)
    uses = [shardplug.replicated(x, group) * factor for x, factor in [(a, 1), (b, 10), (a, 100)]]
    sum(uses[group.rank :]).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([201] * 3, [20] * 3)


@pytest.mark.ranks(2)
def test_pickling_the_model_says_what_to_do():
    with pytest.raises(TypeError, match=r"save its state_dict"):
        pickle.dumps(pair(mlp())[0])


@pytest.mark.ranks(2)
def test_autocast_and_mixed_dtypes():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = nn.Linear(4, 4), nn.Linear(4, 3, dtype=torch.float64)

        def forward(self, x):
            with torch.autocast("cpu"):
                x = self.low(x)
            return self.high(x.double())

    model, dense = pair(Mixed())
    for each in (model, dense):
        torch.manual_seed(0)
        backward(each)
    for found, expected in zip(model.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, rtol=2e-2, atol=2e-3)


@pytest.mark.ranks(2)
def test_a_copy_and_later_parameters_are_bucketed_too():
    model, dense = pair(mlp())
    model, added = copy.deepcopy(model), nn.Linear(3, 3)
    model.append(added), dense.append(copy.deepcopy(added))
    with count_collectives() as count:
        assert_runs_alike(backward, model, dense)
    assert count.calls == 2  # the loss, and one bucket


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("width", [6, 400], ids=["in buckets", "in place"])
@pytest.mark.usefixtures("overlapping")
def test_accumulation_sends_the_gradients_once(width):
    model, dense = pair(Branches(width))
    batches = [(torch.randn(3, 4), route) for route in [(0, 1), (0,), (0, 2)]]
    losses = [model(*batch).sum().clone() for batch in batches]
    with count_collectives() as count:
        with model.no_sync():
            losses[0].backward()
            losses[1].backward()
        assert count.calls == 0
        losses[2].backward()
        grads = [x.grad for x in model.branches.parameters()]
    assert count.bytes == sum(x.nbytes for x in grads)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    for batch in batches:
        dense(*batch).sum().backward()
    assert_runs_alike(lambda model: None, model, dense)


USES = {
    "step": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "zero_grad": lambda model: model.zero_grad(),
    "zeros": lambda model: model.zero_grad(set_to_none=False),
    "assign": lambda model: setattr(model[0].weight, "grad", None),
    "autograd.grad": lambda model: list(
        torch.autograd.grad(model(torch.randn(3, 4)).sum(), list(model.parameters()))
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", USES)
def test_a_sum_that_was_put_off_is_never_missed(use):
    def program(model):
        with shardplug.collectives.no_sync():
            backward(model)
            model[0].weight.sum().backward()  # a gradient that is whole on every rank
            backward(model)
            result = USES[use](model)
        backward(model)
        return result

    assert_runs_alike(program, *pair(mlp()))


@pytest.mark.ranks(3)
def test_a_loss_outside_the_model_with_unequal_tokens_and_a_local_batch():
    model, dense = pair(nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)))
    ids, group = torch.randint(7, (4, 3)), shardplug_parallel.axes_of(model).data
    labels = ids.masked_fill(torch.rand(4, 3) < 0.4, -100)
    local = shardplug.from_local(ids.split([3, 0, 1])[group.rank], 0, group)

    def program(each):
        logits = each(local if each is model else ids)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        return [logits, loss]

    assert_runs_alike(program, model, dense)
    assert len(model(local).local_tensor()) == [3, 0, 1][group.rank]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 4, 1),
        lambda: nn.Conv2d(4, 4, 3, groups=2),
        lambda: nn.ReflectionPad2d(1),
        lambda: nn.CircularPad2d(1),
        lambda: nn.ZeroPad2d(1),
        lambda: nn.InstanceNorm2d(4),
    ],
)
def test_dropout_after_a_layer_in_channels_last(layer):
    """The mask is drawn in the order of memory, so the layer's result must have the dense one."""

    def program(model):
        x = torch.randn(5, 4, 4, 4)
        return [model(x), model(x.to(memory_format=torch.channels_last))]

    torch.manual_seed(0)
    dense = nn.Sequential(layer(), nn.Dropout()).to(memory_format=torch.channels_last)
    assert_runs_alike(program, *pair(dense))
