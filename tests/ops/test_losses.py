import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import split

import shardplug
from shardplug import full_tensor
from shardplug.errors import MismatchError
from shardplug.testing import assert_equals_dense


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy_with_classes_or_probabilities(reduction, smoothing, weighted):
    def loss(logits, target, *weight):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        if not target.is_floating_point():
            options["ignore_index"] = 2
        return F.cross_entropy(logits, target, *weight, **options)

    logits, weight = torch.randn(4, 5, 2, requires_grad=True), [torch.rand(5)] * weighted
    classes = torch.tensor([[0, 4], [2, 2], [3, 1], [4, 2]])
    assert_equals_dense(loss, logits, classes, *weight, limit=8)
    assert_equals_dense(loss, logits, torch.rand(4, 5, 2, requires_grad=True), *weight, limit=4)


@pytest.mark.ranks(2, 4)
def test_a_split_vocabulary_is_never_gathered():
    logits = split(torch.randn(6, 4000), 1).requires_grad_()
    target, weight = torch.tensor([0, 3999, -100, 7, 2000, 1]), torch.rand(4000)
    with shardplug.count_collectives() as count:
        F.cross_entropy(logits, target, weight, label_smoothing=0.1).backward()
    assert 0 < count.bytes <= 6 * 4 * 10, "only a few numbers for each sample may travel"


@pytest.mark.ranks(2)
def test_cross_entropy_of_extreme_logits():
    # One rank's classes are all masked, and a whole row is ignored.
    logits = torch.tensor([[-torch.inf, -torch.inf, 1e4, 9999.0], [1.0, 2.0, 3.0, -torch.inf]])
    for target in [3, -100], [2, 0], [-100, -100]:
        assert_equals_dense(F.cross_entropy, logits, torch.tensor(target), limit=16)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("autocast", [False, True])
def test_cross_entropy_in_half_precision(autocast):
    def loss(logits, target):
        with torch.autocast("cpu", enabled=autocast):
            return F.cross_entropy(logits, target)

    logits = torch.randn(4, 6, dtype=torch.bfloat16)
    assert_equals_dense(loss, logits, torch.tensor([0, 5, 3, 2]), limit=8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("bad", [5, -1])
def test_a_bad_target_raises_on_every_rank(loss, bad):
    logits, target = torch.randn(4, 5), torch.tensor([0, 1, 2, bad])
    for x, y in (split(logits, 1), target), (split(logits), target), (split(logits), split(target)):
        with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
            loss(x, y)
    assert torch.equal(full_tensor(split(logits)), logits), "the group must still work"


@pytest.mark.ranks(2)
def test_bad_arguments_raise_on_every_rank():
    logits, target = split(torch.randn(4, 5), 1), torch.tensor([0, 1, 2, 3])
    with pytest.raises(ValueError, match=r"target of shape \[4\]"):
        F.cross_entropy(logits, target[:3])
    with pytest.raises(RuntimeError, match="all 5 classes"):
        F.cross_entropy(logits, target, torch.ones(4))
    with pytest.raises(RuntimeError, match="label_smoothing"):
        F.cross_entropy(logits, target, label_smoothing=1.5)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(split(torch.tensor([0.5, 1.5])), torch.ones(2))
    with pytest.raises(MismatchError, match="from_local"):
        F.cross_entropy(logits, target.roll(torch.distributed.get_rank()))


@pytest.mark.ranks(3)
def test_the_mean_is_over_all_samples_of_unequal_batches():
    mine = torch.tensor([[1.0], [2.0, 6.0], []][torch.distributed.get_rank()])
    assert F.l1_loss(shardplug.from_local(mine, 0), torch.zeros(3)).item() == 3


@pytest.mark.ranks(3)
def test_ctc_with_joined_targets():
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, [6, 5], [3, 1])

    assert_equals_dense(loss, torch.randn(6, 2, 4), torch.tensor([1, 2, 2, 3]), limit=12)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:torch.chain_matmul", "ignore::shardplug.errors.FallbackWarning")
def test_arguments_that_torch_does_not_pass_to_dispatch():
    def loss(x, y, weight):
        return F.l1_loss(x, y, weight=weight), F.l1_loss(x.sum(0), y[0], weight=weight.sum(0))

    def product(x, out):
        torch.chain_matmul(x, x, out=out)

    assert_equals_dense(loss, *torch.rand(3, 4, 4), limit=20)
    assert_equals_dense(product, *torch.rand(2, 4, 4), gradients=False, limit=12)


@pytest.mark.ranks(2)
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_has_the_gradients_of_its_chunked_kernel(reduction):
    def loss(x, table, weight):
        options = torch.nn.LinearCrossEntropyOptions()
        target = torch.tensor([0, 1, -100, 4])
        return F.linear_cross_entropy(
            x, table, target, weight=weight, reduction=reduction, options=options
        )

    assert_equals_dense(loss, torch.randn(4, 3), torch.randn(5, 3), torch.rand(5), limit=8)
