"""Runs a hollow model, and shows a `Flow` each op as dispatch would see it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import shardplug
from shardplug import Implementation
from shardplug.rules import tensors_in
from shardplug_planner.flow import Flow
from shardplug_planner.hollow import HollowMode, hollow_inputs
from shardplug_planner.repeats import Repeats

#: The arguments and keywords of a call.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Examples = Callable[[nn.Module], Iterable[Inputs]]


def trace(
    hollow: nn.Module, flow: Flow, repeats: Repeats, given: Inputs | None, examples: Examples
) -> dict[str, Exception]:
    """Run the model, and then each part that did not run. Returns the errors, by module."""
    errors: dict[str, Exception] = {}
    paths = {x: path for path, x in hollow.named_parameters()}
    for x, path in paths.items():
        flow.add_parameter(path, x)
    watcher = _Watcher(flow)
    for prefix, module in hollow.named_modules():
        weights = (paths[x] for x in module.parameters() if x.ndim > 1)
        unseen = (x for x in weights if x not in flow.seen and repeats.source_of(x) == x)
        if prefix and not (next(unseen, None) and next(unseen, None)):
            continue
        for args, kwargs in [hollow_inputs(given)] if given and not prefix else examples(module):
            try:
                with watcher:
                    module(*args, **kwargs)
            except Exception as error:  # the blocks that it got through still count
                errors.setdefault(prefix, error)
            else:
                errors.pop(prefix, None)
                break
    return errors


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """No warnings or gradients, a fixed seed and one CPU thread. The user's are put back.

    Planning is thousands of ops that cost less than waking another thread.
    """
    threads = torch.get_num_threads()
    elsewhere = torch.get_default_device().type != "cpu"
    torch.set_num_threads(1)
    try:
        with (
            torch.device("cpu") if elsewhere else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            torch.default_generator.manual_seed(0)  # all ranks must see the same
            yield
    finally:
        torch.set_num_threads(threads)


class _Watcher(TorchFunctionMode):
    """Shows a `Flow` every op that depends on a weight."""

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow, self.table = flow, shardplug.op_table()
        self.implementation = functools.cache(self._implementation)
        self.inside: list[Any] = []

    def _implementation(self, func: Any) -> Implementation | None:
        return next((each for each in self.table.implementations(func) if each.dims), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, found = kwargs or {}, self.implementation(func)
        if not any(x in self.flow.values for x in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        # A body may call its own op, as to check the dtypes.
        if found and found.dims == "composite" and func not in self.inside:
            self.inside.append(func)
            try:
                with self:
                    return found.call(types, args, kwargs, None)
            finally:
                self.inside.pop()
        is_attribute = getattr(func, "__name__", "") == "__get__"
        with contextlib.nullcontext() if is_attribute else HollowMode():
            result = func(*args, **kwargs)
        if found or not is_attribute or func.__self__.__name__ == "data":
            self.flow.follow(func, found and found.dims, args, kwargs, result)
        return result
