"""`ShardplugStrategy` gives what the same script gives in one process."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tests.test_manual import run
from torch.testing import assert_close

import shardplug
from shardplug.cli import main
from shardplug.errors import MismatchError

MESHES = [
    {},
    {"data": 4, "inputs": {"batch": {"data": 0}}},
    {"data": 2, "fully_shard": True},
    {"context": 2},
]
ROOT = Path(__file__).parents[2]


class Scripts:
    """Imports the scripts at first use, and undoes what Lightning leaves in the process."""

    def __getattr__(self, name):
        def call(*args, **kwargs):
            environment = os.environ.copy()
            try:
                with warnings.catch_warnings():
                    # Lightning has advice on most small scripts, and uses old names of torch.
                    warnings.filterwarnings("ignore", module="lightning|torch")
                    from tests.loops import scripts

                    return getattr(scripts, name)(*args, **kwargs)
            finally:
                os.environ.clear()
                os.environ.update(environment)

        return call


scripts = Scripts()


def kind(name):
    from tests.loops import scripts

    return getattr(scripts, name)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """What each script sees in one process, with no process group."""
    folder = tmp_path_factory.mktemp("dense")
    return {
        "folder": folder,
        "fit": {epochs: scripts.fit(None, folder, epochs) for epochs in (1, 3, 4)},
        "fabric": {epochs: scripts.with_fabric(None, folder, epochs)[:2] for epochs in (1, 3, 4)},
        "workers": scripts.with_workers(None, folder),
        **{
            name: scripts.whole_run(None, folder / name, kind(name))[0]
            for name in ("Classifier", "Manual")
        },
    }


@pytest.mark.ranks(4, timeout=300)
@pytest.mark.parametrize("options", MESHES, ids=str)
def test_fit_validate_test_and_predict(options, dense, tmp_path):
    seen, model = scripts.whole_run(options, tmp_path)
    assert_close(seen, dense["Classifier"])
    assert seen["epochs"] == 3 and len(seen["files"]) == 2
    assert any(map(shardplug.layout_of, model.parameters())) is (options.get("data") != 4)
    assert ((5, 5) in model.rows) is ("data" not in options)  # the steps' batches were cut


@pytest.mark.ranks(4, timeout=300)
def test_manual_optimization(dense, tmp_path):
    scripts.network()
    assert_close(scripts.whole_run(MESHES[2], tmp_path, kind("Manual"))[0], dense["Manual"])


@pytest.mark.ranks(4, timeout=300)
def test_the_planners_options(dense, tmp_path):
    scripts.network()
    options = {"example_inputs": torch.ones(5, 3, 4), "speed_per_rank": [2, 1] * 2, "data": 2}
    seen, model = scripts.whole_run(options, tmp_path, kind("Manual"))
    assert_close(seen, dense["Manual"])
    assert len(model.net[0].weight.local_tensor()) == [6, 3][dist.get_rank() % 2]


@pytest.mark.ranks(4, timeout=300)
def test_workers_draw_what_they_draw_in_one_process(dense, tmp_path):
    assert_close(scripts.with_workers({"data": 4}, tmp_path), dense["workers"])


@pytest.mark.ranks(4, timeout=300)
@pytest.mark.parametrize("distributed", [False, True])
def test_resuming_from_one_process_and_on_other_meshes(distributed, dense, tmp_path):
    folder = dense["folder"]
    for epochs, options in enumerate([MESHES[2], {}, MESHES[2]], 2):
        options = {**options, "save_distributed_checkpoint": distributed}
        start = folder / f"{epochs - 1}.ckpt"
        weights = scripts.fit(options, tmp_path, epochs, start, meta=epochs == 3)
        *seen, optimizer = scripts.with_fabric(
            options, tmp_path, epochs, start.with_suffix(".fabric")
        )
        folder = tmp_path
        assert (folder / f"{epochs}.ckpt").is_dir() is distributed
    assert_close(weights, dense["fit"][4])
    assert_close(seen, dense["fabric"][4])
    assert all(shardplug.layout_of(state["sum"]) for state in optimizer.state.values())
    if distributed:
        file = tmp_path / f"{dist.get_rank()}.safetensors"
        assert main(["export", str(tmp_path / "4.ckpt"), str(file), "--key", "state_dict"]) == 0
        assert_close(load_file(file), weights)
    else:
        plain = kind("Classifier").load_from_checkpoint(tmp_path / "4.ckpt")
        assert_close(plain.state_dict(), weights)


@pytest.mark.ranks(4, timeout=300)
def test_fabric_takes_an_optimizer_that_was_made_first(dense, tmp_path):
    *seen, optimizer = scripts.with_fabric(MESHES[2], tmp_path, 1)
    assert_close(seen, dense["fabric"][1])
    assert all(shardplug.layout_of(state["sum"]) for state in optimizer.state.values())


@pytest.mark.ranks(4, timeout=300)
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("options", [{}, {"data": 4}], ids=str)
def test_a_model_that_the_script_has_parallelized(options, dense, tmp_path):
    scripts.network()
    torch.manual_seed(1)
    model, loader = kind("Classifier")(), torch.utils.data.DataLoader(kind("Samples")(11), 5)
    shardplug.parallelize(model.net, **options)
    scripts.trainer({}, tmp_path, max_epochs=1).fit(model, loader)
    assert_close(scripts.weights(model), dense["fit"][1])
    with pytest.raises(ValueError, match="'net' is already parallelized"):
        scripts.trainer({"data": 2}, tmp_path, max_epochs=1).fit(model, loader)


@pytest.mark.ranks(4, timeout=300)
@pytest.mark.filterwarnings("ignore:::lightning")
def test_errors_are_raised_on_every_rank(tmp_path):
    with pytest.raises(TypeError, match=r"no option 'fully_sharded'.*fully_shard, "):
        scripts.strategy({"fully_sharded": True})
    with pytest.raises(ValueError, match="data=3 x context=1 makes 3 ranks, but the job has 4"):
        scripts.fit({"data": 3}, tmp_path, 1)
    (tmp_path / "file").touch()
    for distributed in (False, True):
        with pytest.raises(OSError):
            scripts.fit({"save_distributed_checkpoint": distributed}, tmp_path / "file", 1)

    run = scripts.trainer({"data": 4, "save_distributed_checkpoint": True}, tmp_path, max_epochs=1)
    samples = kind("Samples")(8)
    dealt = torch.utils.data.DataLoader(
        samples, sampler=torch.utils.data.DistributedSampler(samples)
    )
    with pytest.raises(MismatchError, match="drifted apart"):
        run.fit(kind("Classifier")(), dealt)
    with pytest.raises(TypeError, match="storage_options"):
        run.save_checkpoint(tmp_path / "saved", storage_options={})

    own = torch.tensor(float(dist.get_rank()))
    assert run.strategy.reduce(own.clone()) == 1.5
    for combine in (run.strategy.all_gather, lambda x: run.strategy.reduce(x, reduce_op="sum")):
        with pytest.raises(MismatchError, match=r"differs between the ranks.*from_local"):
            combine(own)


@pytest.mark.ranks(4, timeout=300)
@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    scripts.network()
    monkeypatch.chdir(tmp_path)
    page = run("docs/lightning.md")
    assert page.trainer.global_step and shardplug.layout_of(page.model.net[0].weight)
    assert (tmp_path / "last.ckpt").is_file() and page.state["step"]


def test_each_launcher_resumes_the_last_ones_run(dense, tmp_path):
    """Lightning's launchers for Trainer and Fabric, and then `shardplug run`, which is torchrun."""
    jobs = [
        ([], 2, "ckpt", 2),
        ([], 2, "fabric", 2),
        (["-m", "shardplug", "run", "-n", "3"], 3, "fabric", 1),
    ]
    for epochs, (launcher, ranks, first, devices) in enumerate(jobs, 1):
        script = ["-m", "tests.loops.scripts", *map(str, (tmp_path, first, epochs, devices))]
        command = [sys.executable, *launcher, *script]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        assert len(list(tmp_path.glob(f"{epochs}.rank*"))) == ranks
    assert_close(torch.load(tmp_path / "3.ckpt")["state_dict"], dense["fit"][3])
    state = torch.load(tmp_path / "3.fabric")
    assert_close((state["model"], state["seen"]), dense["fabric"][3])


def test_a_launcher_that_lightning_does_not_know(dense, tmp_path):
    """With Open MPI's variables and no mpi4py, Lightning would start ranks of its own."""
    command = [sys.executable, "-m", "tests.loops.scripts", tmp_path, "ckpt", "1", "2"]

    def run_rank(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": "2", "LOCAL_SIZE": "2"}
        env = os.environ | {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
        env["PMIX_NAMESPACE"] = f"prterun-localhost-{os.getpid()}@1"
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, timeout=400)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run_rank, "01"):
            assert done.returncode == 0, done.stderr.decode()
    assert len(list(tmp_path.glob("1.rank*"))) == 2
    assert_close(torch.load(tmp_path / "1.ckpt")["state_dict"], dense["fit"][1])
