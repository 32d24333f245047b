"""What only a real card can prove of random values. tests/ops has the rest, on the simulation."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from tests.devices.hardware import on_ranks
from tests.devices.helpers import on

import shardplug
from shardplug import full_tensor
from shardplug_creation import philox

pytestmark = on_ranks()


def test_the_device_computes_the_hosts_philox_words(device):
    key, rows = torch.tensor([0xA4093822, 0x299F31D0]), torch.tensor([[0, 7], [2**40, 2**62]])
    found = philox.words(key.to(device), rows.to(device), 3, 1000)
    assert torch.equal(found.cpu(), philox.words(key, rows, 3, 1000))


def test_a_given_generator_decides_the_values(device):
    # Torch can make no generator for the simulated device, so there the CPU's stands in.
    is_sim = device == "sim"
    generator = torch.Generator("cpu" if is_sim else device)

    def drawn(seed, default_seed, dim):
        x = shardplug.empty(on(device, dim), 5, 3)
        torch.manual_seed(default_seed)
        with (
            mock.patch("shardplug_testing.sim._rules.apply") if is_sim else contextlib.nullcontext()
        ):
            x.normal_(generator=generator.manual_seed(seed))
        return full_tensor(x).cpu()

    torch.testing.assert_close(drawn(1, 1, 0), drawn(1, 2, 1))
    assert (drawn(1, 1, 0) != drawn(2, 1, 0)).all()


def test_attentions_backward_has_the_mask_of_its_forward_and_heads_differ(device):
    eye = torch.eye(32, device=device).repeat(1, 4, 1, 1)
    values = shardplug.reshard(eye, on(device, 1)).requires_grad_()
    equal_scores = torch.zeros_like(values)
    out = F.scaled_dot_product_attention(equal_scores, equal_scores, values, dropout_p=0.5)
    out.sum().backward()
    weights = full_tensor(out).detach().cpu()[0]
    torch.testing.assert_close(full_tensor(values.grad).cpu()[0, ..., 0], weights.sum(1))
    assert len((weights > 0).unique(dim=0)) == 4
