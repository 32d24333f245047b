"""A trial: one rank parallelizes a shortened model, and takes a step on hollow tensors."""

import copy
import inspect
import itertools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import shardplug
from shardplug_transformers._build import as_dtype
from shardplug_transformers._load import assign
from shardplug_transformers._memory.allocator import freed_but_kept
from shardplug_transformers._memory.lone_rank import lone_rank
from shardplug_transformers._memory.recorder import Allocation, Recorder, peak_of, running_node

#: The bytes that inference sends are those of the prompt and of this many further tokens.
NEW_TOKENS = 128


class Workload(NamedTuple):
    """What the model is given, over all ranks together, and how it is run."""

    batch: int
    length: int
    train: bool
    activation_checkpointing: bool = False
    autocast: str | None = None
    """The name of a dtype."""
    device: str = "cpu"


class Arguments(NamedTuple):
    """The arguments of `parallelize`."""

    data: int = 1
    context: int = 1
    tensor: int = 1
    fully_shard: bool = False
    sequence_parallel: bool = False
    expert_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.data * self.context * self.tensor

    def __str__(self) -> str:
        given = (f", {k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k])
        return f"shardplug.parallelize(model{''.join(given)})"


class Usage(NamedTuple):
    """One rank's bytes. Each part is at its own largest, so they may add up to over `peak`."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    kv_cache: int
    allocator: int
    sent: int


@dataclass
class _Layer:
    """A layer that stands for `count` of them, and when it ran."""

    module: nn.Module
    count: float
    ticks: list[int] = field(default_factory=list)  # at the start and end of each call
    nodes: list[int] = field(default_factory=list)  # the numbers of autograd's next node, likewise

    def was_running(self, tick: int) -> bool:
        return _within(self.ticks, tick)

    def in_the_others(self, nbytes: int, start: int, stop: int | None) -> Allocation:
        """A storage that each of the layers which this one stands for has, other than itself."""
        return Allocation(nbytes, start, stop, copies=self.count - 1)


def run_trial(
    model: Any, counts: dict[str, float], work: Workload, arguments: Arguments, rank: int
) -> tuple[Usage, list[float]]:
    """One rank's usage, and every rank's bytes of weights. `model` stays as it is.

    `counts` says how many layers some of the model's stand for.
    """
    model = copy.deepcopy(model)
    trial = _Trial(model, counts, work)
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        lone_rank(rank, arguments.ranks, trial.count_sent),
    ):
        with shardplug.keep_on_meta():
            shardplug.parallelize(model, **arguments._asdict())
        return trial.run(), _weights_by_rank(trial.copies(), arguments)


class _Trial:
    def __init__(self, model: Any, counts: dict[str, float], work: Workload) -> None:
        self.model, self.work, self.recorder = model, work, Recorder()
        self.layers = [_Layer(model.get_submodule(path), n) for path, n in counts.items()]
        self.sent = 0.0
        self.repeats = 0  # how many calls of the model the present one stands for

    def copies(self) -> Iterator[tuple[Tensor, float]]:
        """Each parameter and buffer, with the number of the whole model's that it stands for."""
        counts = {id(x): each.count for each in self.layers for x in _tensors(each.module)}
        return ((x, counts.get(id(x), 1)) for x in _tensors(self.model))

    def count_sent(self, nbytes: float, summed: Tensor | None) -> None:
        """Count a collective once for each layer that the one which sends it stands for."""
        count = self._count(running_node())
        parts = () if summed is None else self.recorder.allocation(summed).parts
        if total := sum(each.nbytes for each in parts):  # a bucket of several layers' gradients
            count = sum(self._count(each.node) * each.nbytes for each in parts) / total
        self.sent += nbytes * count * self.repeats

    def _count(self, node: int) -> float:
        """The count of the layer that has this autograd node, or whose forward pass is running."""
        busy = (x for x in self.layers if _within(x.nodes, node) or len(x.ticks) % 2)
        return next((layer.count for layer in busy), 1)

    def run(self) -> Usage:
        for layer in self.layers:  # outside the hooks of `parallelize`, which send too
            layer.module.register_forward_pre_hook(partial(self._mark, layer), prepend=True)
            # A checkpoint ends its recomputation by raising.
            layer.module.register_forward_hook(partial(self._mark, layer), always_call=True)
        with self.recorder.recording():
            assign(self.model, {id(x): _allocated(x) for x in _tensors(self.model)})
            ids = torch.ones(self.work.batch, self.work.length, dtype=torch.long)
            self.repeats = 1
            if self.work.train:
                return self._train(ids)
            return self._generate(ids) if self.model.can_generate() else self._infer(ids)

    def _mark(self, layer: _Layer, *_: Any) -> None:
        layer.ticks.append(self.recorder.tick())
        layer.nodes.append(torch.autograd._get_sequence_nr())

    def _train(self, ids: Tensor) -> Usage:
        """A step that is not the first, so the optimizer has its state from the start."""
        model, recorder = self.model.train(), self.recorder
        if self.work.activation_checkpointing:
            model.activation_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        dtype = as_dtype(self.work.autocast)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = _loss(model, ids)
            kept = [each for each in recorder.allocations if each.stop is None]
        end_of_forward = recorder.tick()
        loss.backward()
        end_of_backward = recorder.tick()
        optimizer.step()

        gradients = [recorder.allocation(x.grad) for x in model.parameters() if x.grad is not None]
        activations = []
        for layer in self.layers:
            # The layers that it stands for make their activations as it starts. They free them, and
            # make their gradients, when it frees its last. Autocast's cache goes before that.
            stops = {x: x.stop or end_of_backward for x in kept if layer.was_running(x.start)}
            turn = max(stops.values(), default=end_of_backward)
            for each, stop in stops.items():
                stop = stop if stop < end_of_forward else turn
                activations.append(layer.in_the_others(each.nbytes, layer.ticks[0], stop))
            grads = (x.grad for x in layer.module.parameters() if x.grad is not None)
            gradients += [layer.in_the_others(_local_bytes(x), turn, None) for x in grads]
        trained = [(x, count) for x, count in self.copies() if x.grad is not None]
        states = [(y, count) for x, count in trained for y in optimizer.state[x].values()]
        return self._usage(unrecorded=activations, states=states, gradients=gradients)

    def _infer(self, ids: Tensor) -> Usage:
        """One forward pass."""
        with torch.no_grad():
            self.model(**_inputs(self.model, ids))
        return self._usage()

    def _generate(self, ids: Tensor) -> Usage:
        """`generate`, with a prompt that all but fills the length."""
        model, recorder = self.model, self.recorder
        kept, recorded_before = set[Allocation](), list[int]()

        def before_call(module: nn.Module, args: Any) -> None:
            recorded_before.append(len(recorder.allocations))

        def after_call(module: nn.Module, args: Any, output: Any) -> None:
            """The cache, whatever its class, is what a call leaves behind beside its results."""
            self.repeats = NEW_TOKENS
            made = recorder.allocations[recorded_before[-1] :]
            results = {recorder.allocation(x) for x in output.values() if isinstance(x, Tensor)}
            kept.update({each for each in made if each.stop is None} - results)

        model.register_forward_pre_hook(before_call)
        model.register_forward_hook(after_call)
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=2, use_cache=True, decoder_start_token_id=0
        )
        prompt = ids[:, : max(ids.shape[1] - 1, 1)]
        model.generate(prompt, attention_mask=torch.ones_like(prompt))
        return self._usage(cache=[*kept, *self._in_other_layers(kept)])

    def _in_other_layers(self, kept: Collection[Allocation]) -> list[Allocation]:
        """What the layers that were left out would keep from each call until their next."""
        others = []
        for layer in self.layers:
            starts, ends = layer.ticks[::2], layer.ticks[1::2]
            own = [each for each in kept if layer.was_running(each.start)]
            for start, end, following in itertools.zip_longest(starts, ends, starts[1:]):
                held = (x for x in own if x.start < end and (x.stop is None or x.stop > end))
                others += [layer.in_the_others(x.nbytes, start, following) for x in held]
        return others

    def _usage(
        self,
        unrecorded: Sequence[Allocation] = (),
        states: Sequence[tuple[Tensor, float]] = (),
        gradients: Sequence[Allocation] = (),
        cache: Sequence[Allocation] = (),
    ) -> Usage:
        """Add up the record. What is no other part is an activation, as are the `unrecorded`."""
        weights = list(self.copies())
        weight_bytes, state_bytes = (
            round(sum(_local_bytes(x) * count for x, count in part)) for part in (weights, states)
        )
        lasting = {self.recorder.allocation(x) for x, _ in (*weights, *states)}
        known = {*lasting, *gradients, *cache}
        activations = [*(x for x in self.recorder.allocations if x not in known), *unrecorded]
        passing = {*activations, *gradients, *cache}
        allocator = freed_but_kept(passing) if self.work.device == "cpu" else 0
        return Usage(
            peak=weight_bytes + state_bytes + peak_of(passing) + allocator,
            weights=weight_bytes,
            gradients=peak_of(set(gradients)),  # small ones share a bucket's storage
            optimizer=state_bytes,
            activations=peak_of(activations),
            kv_cache=peak_of(cache),
            allocator=allocator,
            sent=round(self.sent),
        )


def _inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": ids}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return inputs


def _loss(model: Any, ids: Tensor) -> Tensor:
    """A language model's own loss. Any other head is too small for its loss to matter."""
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    if takes_labels and model.get_output_embeddings() is not None:
        return model(**_inputs(model, ids), labels=ids).loss
    return model(**_inputs(model, ids))[0].mean()


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _allocated(x: Tensor) -> Tensor:
    """This rank's part of a meta tensor, as `from_pretrained` would allocate it."""
    layout = shardplug.layout_of(x)
    local = torch.zeros(layout.local_shape if layout else x.shape, dtype=x.dtype)
    return shardplug.from_layout(local, layout) if layout else local


def _local_bytes(x: Tensor) -> int:
    with torch._C.DisableTorchFunctionSubclass():
        return x.nbytes


def _within(marks: list[int], at: int) -> bool:
    """Whether a number is in one of the ranges whose starts and stops alternate in `marks`."""
    return any(start <= at < stop for start, stop in zip(marks[::2], marks[1::2], strict=False))


def _weights_by_rank(copies: Iterable[tuple[Tensor, float]], arguments: Arguments) -> list[float]:
    """Each rank's bytes of weights, as this rank's layouts tell them.

    The step between the ranks of a cut's group tells which axis of the mesh that group is on.
    """
    held = torch.zeros(arguments[:3], dtype=torch.float64)
    strides = [math.prod(arguments[axis + 1 : 3]) for axis in range(3)]
    for x, count in copies:
        size = torch.tensor(x.numel() * x.itemsize * count, dtype=held.dtype)
        for _, split in layout.cuts if (layout := shardplug.layout_of(x)) else ():
            if (group := split.group).size > 1:
                stride = group.ranks[1] - group.ranks[0]
                shape = [n if n > 1 and s == stride else 1 for n, s in zip(held.shape, strides)]  # noqa: B905
                shares = torch.tensor(split.sizes, dtype=held.dtype) / max(split.length, 1)
                size = size * shares.view(shape)
        held += size
    return held.flatten().tolist()
