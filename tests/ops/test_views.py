import numpy as np
import pytest
import torch

import shardplug
from shardplug import ChunkShardingSpec, full_tensor, shard_tensor
from shardplug.errors import AliasError, FallbackWarning
from shardplug.testing import assert_collectives, assert_equals_dense

VIEWS = {
    "view to merge": lambda x: x.view(12, 6),
    "view to split": lambda x: x.view(3, 2, 2, 2, 3),
    "view across cuts": lambda x: x.view(8, 9),
    "flatten": lambda x: x.flatten(),
    "unflatten": lambda x: x.unflatten(2, (3, -1)),
    "reshape that copies": lambda x: x.transpose(0, 2).reshape(-1, 3),
    "reshape that need not": lambda x: x.transpose(0, 1).reshape(4, 3, 2, 3),
    "contiguous that copies": lambda x: x.mT.contiguous(),
    "contiguous that need not": lambda x: x.contiguous(),
    "permute": lambda x: x.permute(2, 0, 1),
    "movedim": lambda x: torch.movedim(x, 0, -1),
    "squeeze": lambda x: x[:1, :, 2:3].unsqueeze(0).squeeze(),
    "slice": lambda x: x[1:, ..., 2:5],
    "steps": lambda x: x[::2, 1::2, ::3],
    "step then view": lambda x: x[..., ::2].view(-1),
    "row": lambda x: x[1],
    "element": lambda x: x[-1, 2, None, 3][0],
    "nothing": lambda x: x[2:1, :, 6:],
    "narrow": lambda x: x.narrow(1, -3, 2),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "diagonal of a matrix": lambda x: x[0].diagonal(-1),
    "einsum that permutes": lambda x: torch.einsum("i...k->k...i", x),
    "einsum of a diagonal": lambda x: torch.einsum("iji->ij", [x[..., :3]]),
    "dtype": lambda x: x.detach().view(torch.int32),
}
OTHERS = {
    "expand": lambda x: x[:, :1].expand(2, 3, 5, 6),
    "expand an element": lambda x: x[1, 1, 1].expand(2, 3),
    "split": lambda x: x.split([1, 0, 5], dim=2) + torch.split(x, 2) + x.chunk(3, 1),
    "unbind": lambda x: x.unbind(1) + tuple(x),
    "tensor_split": lambda x: x.tensor_split([3, 1, 9], -1) + torch.hsplit(x, 2),
    "numpy index": lambda x: x[np.array(1), np.int64(2)],
    "unfold": lambda x: x.unfold(2, 3, 2),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(3, 4, 3, 2)).conj() * 1j),
    "meshgrid": lambda x: torch.meshgrid(x[0, 0], x[:, 0, 0], indexing="xy"),
    "in place": lambda x: (x.reshape(3, 4, 6) * 2).contiguous().view_as(x).sum(0),
    "copy": lambda x: torch.transpose_copy(x, 0, 1).view(-1),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", [*VIEWS, *OTHERS])
def test_values_and_gradients(name):
    assert_equals_dense({**VIEWS, **OTHERS}[name], torch.randn(3, 4, 6), limit=20)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_reaches_the_base_exactly_when_it_does_in_dense(name):
    def write(x):
        base = x * 1
        VIEWS[name](base).mul_(0 if name == "dtype" else 3)
        return base

    assert_equals_dense(write, torch.randn(3, 4, 6), limit=20)


@pytest.mark.ranks(1, 2, 3, 4)
def test_a_reshape_across_the_cuts_keeps_row_order(world_size):
    x = shard_tensor(torch.arange(12).view(3, 4), ChunkShardingSpec(1, range(world_size)))
    assert x.reshape(4, 3).tolist() == torch.arange(12).view(4, 3).tolist()


@pytest.mark.ranks(2)
def test_writes_through_slices_and_elements():
    spec = ChunkShardingSpec(0, [0, 1])
    ones, x = shardplug.ones(spec, 4), shard_tensor(torch.tensor([1.0, 2, 3, 4]), spec)
    with assert_collectives(0):
        ones[:3].zero_()
        x[1].zero_()
    assert ones.tolist() == [0, 0, 0, 1]
    assert x.tolist() == [1, 0, 3, 4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data[0].zero_()])
def test_a_view_that_is_a_copy_refuses_to_go_stale(mode, write):
    with mode():
        x = shardplug.ones(ChunkShardingSpec(1, [0, 1]), 3, 4)
        view = x.view(4, 3)
        of_view = view[1:]
        write(x)
        for use in (view.sum, of_view.sum, lambda: full_tensor(view), view.local_tensor):
            with pytest.raises(AliasError, match="Take the view again"):
                use()
        assert x.view(4, 3).sum() == x.sum()


@pytest.mark.ranks(2)
def test_heads_are_split_and_folded_without_communication():
    x = shardplug.randn(ChunkShardingSpec(2, [0, 1]), 2, 5, 12)
    with assert_collectives(0):
        heads = x.view(2, 5, -1, 3).transpose(1, 2)
        folded = heads.reshape(8, 5, 3)
        back = folded.view(2, 4, 5, 3).transpose(1, 2).reshape(2, 5, 12)
    assert shardplug.layout_of(back).bare is shardplug.layout_of(x).bare
    assert torch.equal(back, x)


@pytest.mark.ranks(2)
def test_ranks_agree_on_contiguity_though_one_holds_a_single_row():
    x = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 3, 4).t()
    assert (x.is_contiguous(), x.stride()) == (False, (1, 4))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        x.view(-1)


@pytest.mark.ranks(2)
def test_shapes_change_in_place():
    x = shard_tensor(torch.arange(6).view(3, 2), ChunkShardingSpec(0, [0, 1]))
    assert x.unsqueeze_(0).transpose_(1, 2).squeeze_().t_() is x
    assert x.tolist() == [[0, 1], [2, 3], [4, 5]]
    y = x.float().requires_grad_() * 2
    y.retain_grad()
    with pytest.raises(NotImplementedError, match="keeps a gradient"):
        y.t_()
    assert y.shape == (3, 2)


@pytest.mark.ranks(2)
def test_a_view_from_the_fallback_writes_through():
    x = shard_tensor(torch.arange(9.0).view(3, 3), ChunkShardingSpec(0, [0, 1]))
    assert x.diagonal().tolist() == [0, 4, 8]
    with pytest.warns(FallbackWarning):
        corners = x.as_strided((2,), (8,))
    corners.fill_(-1)
    assert x.flatten().tolist() == [-1, 1, 2, 3, 4, 5, 6, 7, -1]
