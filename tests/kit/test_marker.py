import os
import warnings

import pytest
import torch
import torch.distributed as dist

import shardplug


@pytest.mark.ranks(1, 2, 3)
def test_the_body_runs_on_every_rank(world_size):
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert dist.get_world_size() == world_size
    assert total == sum(range(world_size + 1))
    assert torch.get_num_threads() == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("function", "result"), [(lambda x: x + 1, 3), (torch.square, 4)])
def test_parameters_and_fixtures_arrive(function, result, tmp_path):
    assert function(torch.tensor(2)) == result
    (tmp_path / str(dist.get_rank())).touch()
    dist.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("attempt", range(2))
def test_nothing_leaks_to_the_next_test(attempt, monkeypatch):
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert "LEAK" not in os.environ
    assert not hasattr(torch, "leak")
    assert torch.is_grad_enabled()
    assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")
    with pytest.raises(UserWarning):
        warnings.warn("an error, as in the rest of the suite", stacklevel=1)
    os.environ["LEAK"] = "1"
    monkeypatch.setattr(torch, "leak", 1, raising=False)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    warnings.simplefilter("ignore")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("ops", [[torch.unique, torch.Tensor.__pow__, torch.ops.aten.add.Tensor]])
def test_torch_functions_arrive_as_themselves(ops):
    assert ops == [torch.unique, torch.Tensor.__pow__, torch.ops.aten.add.Tensor]


@torch.overrides.wrap_torch_function(lambda x: (x,))
def unknown_op(x):
    return x + 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("attempt", range(2))
def test_the_fallback_warns_in_every_test(attempt):
    with pytest.warns(shardplug.errors.FallbackWarning):
        unknown_op(shardplug.from_local(torch.eye(2), 0))


@pytest.mark.ranks(1, env={"SHARDPLUG_TIMEOUT": "7"})
class TestInAClass:
    def test_env(self):
        assert os.environ["SHARDPLUG_TIMEOUT"] == "7"
