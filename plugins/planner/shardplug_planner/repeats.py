"""Skips a layer that repeats an earlier one, so that it can take that one's plan."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardplug.rules import find_tensors
from shardplug_planner.flow import Flow

# Attributes such as `layer_idx`, which only say where a layer is.
_POSITION = re.compile(r"(^|_)(idx|id|index|number)$")


class Repeats:
    """Watches the items of a hollow model's lists of layers.

    Two are alike if their classes, shapes, settings and inputs are, and no label enters or leaves.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        #: For each layer that was skipped, the one that it repeats. Inner layers come first.
        self.sources: dict[str, str] = {}
        self._results: dict[Any, tuple[str, Any]] = {}
        self._ran: set[str] = set()

    def watch(self, model: nn.Module) -> None:
        for prefix, parent in model.named_modules():
            is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
            for name, layer in parent.named_children() if is_list else ():
                path = f"{prefix}.{name}.".lstrip(".")
                own = [path + key for key, _ in layer.named_parameters(remove_duplicate=False)]
                if len(own) > 1 and all(key in self.flow.shapes for key in own):  # none is tied
                    layer.forward = functools.partial(self._run, path, _kind(layer), layer.forward)

    def source_of(self, path: str) -> str:
        """The parameter that was traced in place of this one, which may be itself."""
        for layer, source in reversed(self.sources.items()):
            path = source + path.removeprefix(layer) if path.startswith(layer) else path
        return path

    def _run(
        self, path: str, kind: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        values = (*args, *kwargs.values())
        key = kind, *(x.shape for x in find_tensors(values)), *filter(_is_setting, values)
        source, result = self._results.get(key, (path, None))
        is_closed = self._is_plain(values)
        if source != path and path not in self._ran and is_closed and self._is_plain(result):
            self.sources.setdefault(path, source)
            return result
        result = forward(*args, **kwargs)
        self._ran.add(path)
        self.sources.pop(path, None)
        if is_closed and self._is_plain(result):
            self._results.setdefault(key, (path, result))
        return result

    def _is_plain(self, value: Any) -> bool:
        """Whether no tensor in it has labels or is a weight, so that no block goes through it."""
        found = (self.flow.of(x) for x in find_tensors(value))
        return not any(
            self.flow.units.live(labels) is not None or (origin and origin.pure)
            for labels, origin in found
        )


def _is_setting(value: Any) -> bool:
    return value is None or isinstance(value, int | str)


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """A key that is equal for layers with the same classes, shapes and settings."""
    shapes: list[tuple[str, Tensor]] = [*layer.named_parameters(), *layer.named_buffers()]
    return (
        *((name, x.shape) for name, x in shapes),
        *(type(module) for module in layer.modules()),
        *(
            (name, value)
            for module in layer.modules()
            for name, value in vars(module).items()
            if _is_setting(value) and not _POSITION.search(name)
        ),
    )
