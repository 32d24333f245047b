"""Finds the tensors that a `score_mod` or `mask_mod` of flex attention captures.

They may be in closures, globals or attributes, so the only sure way is to run the function. That
also records it as a graph, which can then be given other tensors in their place.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from shardplug import layout_of, pending_groups, rules
from shardplug.errors import UnsupportedOpError

_Function = Callable[..., Tensor]
LABELS = "batch", "heads"

# The compiler knows these methods only as operators.
_BINARY = "sub", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_REFLECTED = {getattr(Tensor, f"__r{name}__"): getattr(operator, f"__{name}__") for name in _BINARY}
_OPERATORS = {
    getattr(Tensor, f"__{name}__"): getattr(operator, f"__{name}__")
    for name in (*_BINARY, "ipow", "getitem")
}


def is_plain(x: Tensor) -> bool:
    return not (layout_of(x) or pending_groups(x))


@dataclass
class Mod:
    """A user's function, ready to run on one rank's samples and heads."""

    function: _Function
    labels: list[list[str | None]] | None = None
    """For each captured tensor, the dims that only a sample's or head's number indexes. It is
    None if `function` is still the user's own, and keeps its tensors."""

    def on_part(self, captured: Sequence[Tensor], samples: Tensor, heads: Tensor) -> _Function:
        """The function for a kernel whose samples and heads have these global numbers."""
        function, is_graph = self.function, self.labels is not None

        def with_global_numbers(*args: Tensor) -> Tensor:
            *score, b, h, q, kv = args
            own = (*score, samples[b].to(b.dtype), heads[h].to(h.dtype), q, kv)
            return function(*captured, b, h, *own) if is_graph else function(*own)

        return with_global_numbers


def lifted(function: _Function, query: Tensor, scores: bool) -> tuple[Mod, list[Tensor]]:
    """The function, and the tensors that it needs as operands. `scores` is true for a `score_mod`.

    It needs none if all that it captures is plain and has no gradient to be summed over the ranks.
    """
    dtypes = [query.dtype] * scores + [torch.int32] * 4
    with _Recorder(dtypes, query.device) as recorder:
        result = function(*recorder.inputs)
    recorder.graph.output(rules.map_tensors(recorder.node_for, result))
    captured = [x for x, _ in recorder.captured.values()]
    if not (recorder.met_shards or any(map(_needs_moving, captured))):
        return Mod(function), []
    if recorder.hides_gradients:
        raise UnsupportedOpError(
            "flex_attention cannot shard a function that has a custom autograd Function or turns "
            "gradients off, and also captures a tensor that is sharded or requires a gradient. "
            "Write it with ordinary ops and detach()"
        )
    labels = [recorder.index_locally(*pair, query.shape) for pair in recorder.captured.values()]
    return Mod(_module(_Code(recorder.graph)), labels), captured


def _needs_moving(x: Tensor) -> bool:
    return not is_plain(x) or (x.requires_grad and torch.is_grad_enabled())


@dataclass(unsafe_hash=True)
class _Code:
    """A graph that equals any other with the same steps."""

    graph: fx.Graph = field(compare=False)
    steps: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.steps = tuple(
            (node.target, repr((node.args, node.kwargs))) for node in self.graph.nodes
        )


@functools.lru_cache(maxsize=256)
def _module(code: _Code) -> fx.GraphModule:
    """One module for equal graphs, since torch would compile its kernel again for a new one."""
    return fx.GraphModule(nn.Module(), code.graph)


class _Recorder(TorchFunctionMode):
    """Records the calls that depend on `inputs`, which are meta tensors. It just runs the others.

    The graph takes the captured tensors, the local numbers of a sample and a head, and `inputs`.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
        self.graph, self._device, self._tracked = fx.Graph(), device, torch.is_grad_enabled()
        self.inputs = [torch.empty((), dtype=dtype, device="meta") for dtype in dtypes]
        self._local = [self.graph.placeholder(f"local_{label}") for label in LABELS]
        # Both dicts are by id, and hold each tensor so that its id stays its own.
        self._traced = {
            id(x): (x, self.graph.placeholder(f"input_{at}")) for at, x in enumerate(self.inputs)
        }
        self.captured: dict[int, tuple[Tensor, fx.Node]] = {}
        self.met_shards = self.hides_gradients = False

    def node_for(self, x: Tensor) -> fx.Node:
        if id(x) not in self._traced and id(x) not in self.captured:
            with self.graph.inserting_before(self._local[0]):
                self.captured[id(x)] = x, self.graph.placeholder(f"captured_{len(self.captured)}")
        return (self._traced.get(id(x)) or self.captured[id(x)])[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        tensors = list(rules.tensors_in(call))
        self.met_shards |= not all(map(is_plain, tensors))
        if not any(id(x) in self._traced for x in tensors):
            return func(*args, **call[1])
        if func == Tensor.device.__get__:
            return self._device
        result = self._run_on_meta(func, *fx.node.map_aggregate(call, self._on_meta))
        if result is None or any(True for _ in rules.tensors_in(result)):
            self.hides_gradients |= self._tracked and not torch.is_grad_enabled()
            self._note(result, self._step(func, *rules.map_tensors(self.node_for, call)))
        return result

    def _on_meta(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._traced:
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    @staticmethod
    def _run_on_meta(func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.__getitem__:  # torch would read the value of a 0-dim index
            return args[0][rules.map_tensors(lambda x: x if x.ndim else 0, args[1])]
        return func(*args, **kwargs)

    def _step(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        name = getattr(func, "__name__", "")
        if func in _OPERATORS:
            return self.graph.call_function(_OPERATORS[func], args)
        if func in _REFLECTED:
            return self.graph.call_function(_REFLECTED[func], args[::-1])
        if name == "__get__":
            return self.graph.call_function(getattr, (args[0], func.__self__.__name__))
        if func in (getattr(Tensor, name, None), getattr(Tensor.__base__, name, None)):
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(func, args, kwargs)

    def _note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._traced[id(result)] = result, node
        for at, item in enumerate(result) if isinstance(result, tuple | list) else ():
            self._note(item, self.graph.call_function(operator.getitem, (node, at)))

    def index_locally(self, x: Tensor, node: fx.Node, sizes: Sequence[int]) -> list[str | None]:
        """Label the dims of a captured tensor that may stay cut, and index them by local number."""
        labels: list[str | None] = [None] * x.ndim
        uses = list(node.users)
        if is_plain(x) or any(
            u.target is not operator.getitem or u.args[0] is not node for u in uses
        ):
            return labels
        indices = [[*u.args[1]] if isinstance(u.args[1], tuple) else [u.args[1]] for u in uses]
        numbers = [self.graph.find_nodes(op="placeholder")[at] for at in (-4, -3)]
        for dim, entries in enumerate(zip(*indices, strict=False)):
            if not all(isinstance(entry, fx.Node) or type(entry) is int for entry in entries):
                break  # after None or ..., an entry's place is not its dim
            for label, number, local, size in zip(
                LABELS, numbers, self._local, sizes, strict=False
            ):
                if set(entries) == {number} and x.shape[dim] == size and label not in labels:
                    labels[dim] = label
                    for use, index in zip(uses, indices, strict=True):
                        index[dim] = local
                        use.update_arg(1, tuple(index))
        return labels
