"""Lightning scripts that are run alike in one process and on ranks. Each returns what it saw."""

import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import shardplug
from shardplug_lightning import ShardplugStrategy


class Samples(Dataset):
    """Noise is added as they load, so it comes from a worker's generator if there is one."""

    def __init__(self, count, noise=0.0):
        generator = torch.Generator().manual_seed(count)
        self.inputs = torch.randn(count, 3, 4, generator=generator, dtype=torch.float64)
        self.labels, self.noise = torch.randint(3, (count,), generator=generator), noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, at):
        noise = self.noise and self.noise * torch.randn(())
        return self.inputs[at] + noise, self.labels[at]


def network(dropout=0.0):
    layers = nn.Linear(4, 9), nn.GELU(), nn.Dropout(dropout), nn.Linear(9, 3)
    return nn.Sequential(*layers).double()


class Classifier(lightning.LightningModule):
    """Like many, it has no `forward`, and its steps call a submodule."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.total = torchmetrics.SumMetric()
        self.rows = set()

    def logits(self, x):
        self.rows.add((len(x), len(x.local_tensor() if shardplug.layout_of(x) else x)))
        return self.net(x).mean(1)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("seen", float(len(batch[1])), reduce_fx="sum", on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.logits(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.total.update(loss)
        self.log_dict({"val": loss, "accuracy": self.accuracy, "total": self.total}, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return {"logits": self.logits(batch[0])}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Manual(Classifier):
    """It steps inside `training_step`, and has a parameter and a `forward` of its own."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.automatic_optimization = False
        self.scale = nn.Parameter(torch.ones(3, dtype=torch.float64))

    def forward(self, x):
        return self.logits(x) * self.scale

    def training_step(self, batch):
        for _ in range(2):
            self.manual_backward(loss := F.cross_entropy(self(batch[0]), batch[1]))
            self.clip_gradients(self.optimizers(), 0.05, "value")
            self.optimizers().step()
            self.optimizers().zero_grad()
        self.log("loss", loss)


def strategy(options):
    return "auto" if options is None else ShardplugStrategy(**options)


def trainer(options, folder, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings = {"accelerator": "cpu", **quiet, **settings}
    return lightning.Trainer(strategy=strategy(options), default_root_dir=folder, **settings)


def weights(model):
    return {key: shardplug.full_tensor(x).clone() for key, x in model.state_dict().items()}


def whole_run(options, folder, kind=Classifier):
    """Fit until it stops early, and then validate, test and predict with the best model."""
    lightning.seed_everything(1, verbose=False)
    model, held_out = kind(dropout=0.2), DataLoader(Samples(7), 3)
    best = ModelCheckpoint(folder / "saved", "{epoch}-{val:.3f}", monitor="val", save_top_k=2)
    automatic = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    run = trainer(
        options,
        folder,
        max_epochs=9,
        callbacks=[best, EarlyStopping("val", min_delta=1.0, patience=2)],
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        **automatic if model.automatic_optimization else {},
    )
    run.fit(model, DataLoader(Samples(11), 5, shuffle=True), held_out)
    seen = {"last": weights(model), "epochs": run.current_epoch, "logged": {**run.callback_metrics}}
    seen["validated"] = run.validate(model, held_out, ckpt_path="best", verbose=False)
    seen["tested"] = run.test(model, held_out, verbose=False)
    seen["predicted"] = run.predict(model, held_out)
    rows = (folder / "lightning_logs/version_0/metrics.csv").read_text().split()[1:]
    seen["csv"] = [[float(cell or 0) for cell in row.split(",")] for row in rows]
    seen["files"] = {path.name: 0 for path in (folder / "saved").iterdir()}
    return seen, model


def fit(options, folder, epochs, start=None, meta=False, **settings):
    """Train up to an epoch, and save. No step draws random numbers, as Lightning saves no seed."""
    torch.manual_seed(1)
    model = Classifier()
    if meta:
        model.net.to("meta")
    run = trainer(options, folder, max_epochs=epochs, enable_checkpointing=False, **settings)
    run.fit(model, DataLoader(Samples(11), 5), ckpt_path=start)
    run.save_checkpoint(folder / f"{epochs}.ckpt")
    return weights(model)


def with_workers(options, folder):
    lightning.seed_everything(1, workers=True, verbose=False)
    loaders = [DataLoader(Samples(4, noise=1.0), 4, num_workers=1) for _ in range(2)]
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy(options))
    fabric.launch()
    predicted = trainer(options, folder).predict(Classifier(), loaders[0])
    return predicted, list(fabric.setup_dataloaders(loaders[1]))


def with_fabric(options, folder, epochs, start=None, **settings):
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy(options), **settings)
    fabric.launch()
    torch.manual_seed(1)
    model = network()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)  # it has state at once
    held = model[0].weight[:]  # a view keeps sharding from reusing the parameter's object
    model, optimizer = fabric.setup(model, optimizer)
    del held
    state = {"model": model, "optimizer": optimizer, "epoch": 0, "seen": []}
    if start:
        fabric.load(start, state)
    loader = fabric.setup_dataloaders(DataLoader(Samples(11), 4))
    while state["epoch"] < epochs:
        for at, (x, y) in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=at == 0):
                logits = model(x).mean(1)
                fabric.backward(loss := F.cross_entropy(logits, y))
            if at:
                norm = fabric.clip_gradients(model, optimizer, max_norm=0.3)
                optimizer.step()
                optimizer.zero_grad()
                summed = fabric.all_reduce(loss.detach(), reduce_op="sum")
                state["seen"].append([norm, summed, fabric.all_gather(logits.detach())])
        state["epoch"] += 1
    fabric.save(folder / f"{epochs}.fabric", state)
    return weights(model), state["seen"], optimizer


if __name__ == "__main__":
    # A job: the folder, the first user of the strategy, the last epoch, and `devices`.
    folder, epochs, devices = Path(sys.argv[1]), int(sys.argv[3]), int(sys.argv[4])
    options = {"data": devices, "fully_shard": True} if epochs == 1 else {}
    for name in sorted(["ckpt", "fabric"], key=lambda name: name != sys.argv[2]):
        start = folder / f"{epochs - 1}.{name}" if epochs > 1 else None
        run = fit if name == "ckpt" else with_fabric
        run(options, folder, epochs, start, devices=devices)
    (folder / f"{epochs}.rank{torch.distributed.get_rank()}").touch()
