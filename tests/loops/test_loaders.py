"""Loops of one's own, with torchmetrics and accelerate."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from tests.test_manual import examples, run
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor
from shardplug.errors import MismatchError

ON_RANKS = pytest.mark.ranks(4, timeout=300)


def start(monkeypatch):
    """Make this rank look like one of a new job, which has sharded nothing yet."""
    from accelerate.state import AcceleratorState, GradientState

    from shardplug_parallel.libraries import copies

    copies.sharing.clear()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    rank, size = dist.get_rank(), dist.get_world_size()
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    for name, value in {**job, "OMP_NUM_THREADS": 1, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3))


@ON_RANKS
def test_the_page_gives_what_one_process_gives(tmp_path, monkeypatch):
    start(monkeypatch)
    monkeypatch.chdir(tmp_path)
    page = run("docs/training.md")
    assert page.accelerator.num_processes == 4 and len(page.printed) == (dist.get_rank() == 0)

    # The page's own definitions, with no sharding, and then its loops as one process runs them.
    dense, first = {}, examples("docs/training.md")[0]
    exec(first.replace("shardplug.parallelize(model, data=2)", ""), dense)
    model, optimizer, dataset = dense["model"], dense["optimizer"], dense["dataset"]
    dense["losses"] += [dense["step"](*batch) for batch in DataLoader(dataset, 5, shuffle=True)]
    assert_close(page.losses, dense["losses"], rtol=1e-5, atol=1e-6)
    x, y = dataset.tensors
    assert_close(page.results[0], (model(x).argmax(1) == y).float().mean())
    if dist.get_rank() == 0:
        assert_close(torch.load("weights.pt"), model.state_dict())
    for at, (x, y) in enumerate(DataLoader(dataset, 6)):
        (nn.functional.cross_entropy(model(x), y) / 2).backward()
        if at % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] /= 2
    assert_close(list(map(full_tensor, page.model.parameters())), list(model.parameters()))


def measure(model, batches, **options):
    import torchmetrics as tm

    classes = {"task": "multiclass", "num_classes": 3, **options}
    of_labels = tm.MetricCollection([tm.ConfusionMatrix(**classes), tm.AUROC(**classes)])
    of_values = [kind(**options) for kind in (tm.SumMetric, tm.CatMetric, tm.MeanMetric)]
    pearson, counted = tm.PearsonCorrCoef(**options), tm.SumMetric(**options)
    with torch.no_grad():
        for x in batches:
            out = model(x)
            of_labels.update(out, torch.arange(len(x)) % 3)
            pearson.update(out[:, 0], x[:, 0])
            counted.update(len(x))
            steps = [each(out[:, 1]) for each in of_values]
    results = [
        *of_labels.compute().values(),
        *(m.compute() for m in (*of_values, pearson, counted)),
    ]
    return list(map(full_tensor, [*results, *steps]))


@ON_RANKS
@pytest.mark.parametrize("options", [{}, {"data": 4}, {"data": 2, "fully_shard": True}], ids=str)
def test_metrics_equal_those_of_one_process(options, monkeypatch):
    start(monkeypatch)
    model, batches = network(), torch.randn(8, 4).split(5)
    expected = measure(model, batches, sync_on_compute=False)
    assert_close(measure(shardplug.parallelize(model, **options), batches), expected)


@ON_RANKS
@pytest.mark.parametrize("kind", ["plan", "data", "tensors"])
def test_a_sum_counts_once_however_the_ranks_came_to_share(kind, monkeypatch):
    from torchmetrics import SumMetric

    from shardplug_parallel import Data

    start(monkeypatch)
    before, metric, x = SumMetric(), SumMetric(), torch.ones(5)
    before.update(x)
    assert before.compute() == 20  # with nothing sharded, each rank has data of its own
    if kind == "plan":
        shardplug.shard_module(network(), ShardingPlan({"0.*": ChunkShardingSpec(0, range(4))}))
    elif kind == "data":
        Data().shard(network())
    else:
        x = shardplug.shard_tensor(x, ChunkShardingSpec(0, range(4)))
    metric.update(x)
    assert metric.compute() == 5


@ON_RANKS
def test_the_ranks_own_parts_are_still_combined(monkeypatch):
    from torchmetrics import CatMetric, SumMetric

    from shardplug_parallel import axes_of

    start(monkeypatch)
    data = axes_of(shardplug.parallelize(network(), data=2)).data
    told, guessed = SumMetric(process_group=data.process_group), CatMetric()
    told.update(3)
    guessed.update(data.rank)
    assert told.compute() == 6
    with pytest.warns(UserWarning, match="CatMetric differs.*process_group="):
        assert guessed.compute().tolist() == [0, 1]

    start(monkeypatch)  # two replicas, each split over two ranks
    pair = shardplug.collectives.subgroup(shardplug.group_of(), [[0, 1], [2, 3]])
    plan = ShardingPlan({"0.*": ChunkShardingSpec(0, pair.ranks)})
    shardplug.shard_module(network(), plan, process_group=pair)
    (metric := SumMetric()).update(3)
    assert metric.compute() == 6

    start(monkeypatch)
    (model := network())[2].rank_local = True
    shardplug.shard_module(model, ShardingPlan({"0.*": ChunkShardingSpec(0, range(4))}))
    (metric := SumMetric()).update(3)
    assert metric.compute() == 12


@ON_RANKS
@pytest.mark.parametrize("options", [{}, {"data": 4}], ids=str)
def test_accelerate_raises_where_it_would_differ(options, tmp_path, monkeypatch):
    from accelerate import Accelerator

    start(monkeypatch)
    accelerator, model = Accelerator(cpu=True), shardplug.parallelize(network(), **options)
    with pytest.raises(RuntimeError, match=r"(?s)DistributedDataParallel.*evaluation_mode=True"):
        accelerator.prepare(model)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(RuntimeError, match=r"4 times for each batch.*split_batches=True"):
        accelerator.prepare(scheduler)
    out = model(torch.randn(5, 4)).detach()
    for combine in (accelerator.gather, accelerator.gather_for_metrics, accelerator.reduce):
        with pytest.raises(RuntimeError, match=r"once for each rank.*full_tensor"):
            combine({"out": out})
    with pytest.raises(RuntimeError, match="once for each rank"):
        accelerator.gather_for_metrics(["a", "b"])
    assert accelerator.reduce(torch.tensor(3.0), "mean") == 3
    assert accelerator.gather(torch.tensor([dist.get_rank()])).tolist() == [0, 1, 2, 3]
    if not options and accelerator.is_main_process:
        with pytest.raises(Exception, match=r"shardplug\.save"):
            accelerator.save_state(tmp_path, safe_serialization=False)

    data = torch.randn(8, 4)
    part = next(iter(accelerator.prepare(DataLoader(data, 2))))
    assert_close(accelerator.gather_for_metrics(part), data)
    assert_close(*(full_tensor(model(x)) for x in (shardplug.from_local(part, 0), data)))
    with pytest.raises(MismatchError, match="drifted apart"):
        model(part)


def test_shardplug_imports_none_of_these_libraries():
    code = (
        "import sys, shardplug, shardplug.cli; shardplug.cli.main(['list-ops']);"
        "shardplug.parallelize; print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert "shardplug_parallel.libraries" in imported
    assert not imported & {"lightning", "torchmetrics", "accelerate", "shardplug_lightning"}


@ON_RANKS
def test_a_metric_that_is_older_than_the_plugin_is_adapted_too(monkeypatch):
    import torchmetrics

    from shardplug_parallel.libraries import metrics

    start(monkeypatch)
    metric = torchmetrics.SumMetric()
    del metric.update  # as it is without the plugin
    metric.update, metric._update_count = metric.update, 1
    for name in ("sync", "_wrap_update"):  # so that they are put back
        monkeypatch.setattr(torchmetrics.Metric, name, getattr(torchmetrics.Metric, name))
    metrics.adapt(torchmetrics.metric)
    metric.update(shardplug.ones(ChunkShardingSpec(0, range(4)), 5))
    assert metric.compute() == 5
