"""Writes down the ATen ops and collectives that this rank runs, below dispatch and autograd.

A ShardedTensor is its shard, so at this level all tensors are local, whoever wrote the op. A value
is known by its place in memory and not by its object, which an implementation may swap or alias.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shardplug import PartialTensor, ShardedTensor, checksum, op_name, rules
from shardplug_compile import draws

aten, collectives = torch.ops.aten, torch.ops.shardplug

# A compiler would take these results for copies, and miss a write to one.
_UNSAFE_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
# Their schemas do not say that they write the running statistics.
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_READING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# The methods that read memory with no ATen op.
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr"}
# These read the tensors in a list as numbers, and hide that from dispatch modes.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def memory_of(x: Tensor) -> StorageWeakRef:
    """A key for a tensor's storage. Even once that is freed, no other storage has an equal key."""
    with torch._C.DisableTorchFunction():
        return StorageWeakRef(x.untyped_storage())


def is_ordinary(x: Tensor) -> bool:
    """Whether a tensor's values are simply what its memory holds, at its strides."""
    wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    with torch._C.DisableTorchFunction():
        return x.layout is torch.strided and not (wrapper or x.is_nested or x.is_quantized)


def bytes_of(x: Tensor) -> Tensor:
    """All of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


class Recorder(TorchDispatchMode):
    """Builds `graph` from the ops that run in its block. They still run, on real values."""

    records_graph = True  # `rules.is_readable` looks for this

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: dict[fx.Node, Tensor] = {}
        """The tensors that came from neither an input nor an op, such as a cached index."""
        self.obstacles: list[str] = []
        """Why running the graph again would not do what the program does."""
        self.written: dict[StorageWeakRef, tuple[Tensor, Tensor]] = {}
        """The memory of inputs and constants that was written, and a copy of how it was."""
        self.call = ""
        """The sharded op that is running, for messages."""
        self._nodes: dict[Hashable, fx.Node] = {}
        self._sources: dict[StorageWeakRef, Tensor] = {}  # the inputs and constants
        self._checksums: dict[StorageWeakRef, str] = {}
        self._devices = devices  # the accelerators
        self._generators = draws.generator_states(devices)  # as the last recorded draw left them

    def refuse(self, why: str) -> None:
        self.obstacles.append(f"{self.call or 'it'} {why}")

    def add_input(self, x: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        self._sources[memory_of(x)] = x
        self._note(x, node)
        return node

    def node_of(self, x: Tensor) -> fx.Node:
        """The node that has this tensor's value."""
        if (node := self._nodes.get(_place(x))) is None:
            if (memory := memory_of(x)) in self._checksums and memory not in self._sources:
                self.refuse("views a tensor without an op")
            elif x.requires_grad and torch.is_grad_enabled():
                self.refuse("uses a tensor that needs a gradient, and is not among its operands")
            self.constants[node := self.add_input(x)] = x.detach()
        return node

    def check_memory(self, tensors: Sequence[Tensor]) -> None:
        """Notice a kernel that was called directly, and wrote to one of these tensors."""
        for memory, x in {memory_of(x): x for x in tensors}.items():
            if self._checksums.get(memory, now := checksum(bytes_of(x))) == now:
                continue
            if memory in self._sources and memory not in self.written:
                raise RuntimeError(
                    f"cannot compile {self.call or 'this module'}: it wrote to an input with a "
                    "kernel that is no torch.library op, and that write cannot be undone"
                )
            self._checksums[memory] = now
            self.refuse("uses what a kernel wrote that is no torch.library op")

    def check_generators(self) -> None:
        """Notice code that has seeded a generator, or set its state."""
        if draws.generator_states(self._devices) != self._generators:
            self.refuse("changes a random generator other than by drawing from it")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # otherwise autograd has decomposed it already
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = _tensors((args, kwargs))
        if not isinstance(func, OpOverload) or not all(map(is_ordinary, given)):
            self.refuse(f"calls {func} on something other than dense tensors")
            return func(*args, **kwargs)
        if any(x.is_meta for x in given):  # an implementation is working out a shape
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # each run must get a tensor of its own
            func = aten.clone.default
        traced = tree_map_only(Tensor, self.node_of, (args, kwargs))
        written = _written(func, args, kwargs)
        if not func.is_view:
            self.check_memory(given)
        for x in written:
            if (memory := memory_of(x)) in self._sources and memory not in self.written:
                self.written[memory] = bytes_of(x), bytes_of(x).clone()
        if is_draw := draws.is_draw(func, args, kwargs):
            self.check_generators()
        result = func(*args, **kwargs)
        if is_draw:
            self._generators = draws.generator_states(self._devices)
        made = _tensors(result)
        if any(x.is_meta for x in made):
            return result
        if why := _obstacle(func, args, kwargs, made):
            self.refuse(why)
            made = list(filter(is_ordinary, made))
        if func.overloadpacket in _EMPTY:  # so that a kernel's hidden write changes the checksum
            bytes_of(result).fill_(0x55)
        for x in written:
            self._checksums.pop(memory_of(x), None)
        node = self._add(func, traced, made)
        for x in written:
            self._note(x, self._nodes.get(_place(x), node))
        self._note_results(result, node, made)
        return result

    def _add(self, func: OpOverload, traced: Any, made: list[Tensor]) -> fx.Node:
        """Add the op, in a form that a compiler neither misreads nor moves."""
        add = self.graph.call_function
        if func is collectives.all_reduce.in_place:
            total = add(collectives.all_reduce.default, traced[0])
            return add(aten.copy_.default, (traced[0][0], total))
        if draws.is_draw(func, *traced):
            return draws.add(self.graph, func, traced, made)
        if torch.Tag.inplace_view in func.tags:  # the old node must keep its shape
            name, _, overload = func.__name__.partition(".")
            func = getattr(getattr(aten, name.removesuffix("_"), None), overload, func)
        return add(_UNSAFE_VIEWS.get(func, func), *traced)

    def _note_results(self, result: Any, node: fx.Node, made: list[Tensor]) -> None:
        if isinstance(result, tuple | list):
            for at, item in enumerate(result):
                if item is not None:
                    part = self.graph.call_function(operator.getitem, (node, at))
                    self._note_results(item, part, made)
        elif any(result is x for x in made):
            self._note(result, node)

    def _note(self, x: Tensor, node: fx.Node) -> None:
        self._nodes[_place(x)] = node
        node.meta["like"] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        node.meta["device"] = x.device
        if (memory := memory_of(x)) not in self._checksums:
            self._checksums[memory] = checksum(bytes_of(x))


def _tensors(value: Any) -> list[Tensor]:
    return list(rules.tensors_in(value))


def _place(x: Tensor) -> Hashable:
    """A key that is equal for tensors which show the same memory in the same way."""
    form = x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()
    return memory_of(x), x.storage_offset(), form


def _written(func: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose memory a call writes, which an op such as `t_` does not."""
    if func.overloadpacket in _BATCH_NORMS:
        return _tensors(args[3:5])
    return [] if torch.Tag.inplace_view in func.tags else rules.written(func, args, kwargs)


def _obstacle(func: OpOverload, args: Any, kwargs: Any, made: list[Tensor]) -> str | None:
    """Why a graph cannot hold this call, which has just run."""
    packet, tags = func.overloadpacket, func.tags
    if not all(map(is_ordinary, made)):
        return f"gets something other than a dense tensor from {func}"
    depends_on_values = any(tag in tags for tag in _READING_TAGS) and "output_size" not in kwargs
    if packet is aten.index:
        depends_on_values = any(x.dtype in (torch.bool, torch.uint8) for x in _tensors(args[1]))
    if depends_on_values:
        return f"needs a tensor's values on the host, in {func}"
    if packet in (aten.set_, aten.resize_, aten.resize_as_):
        return f"gives a tensor other memory, in {func}"
    if packet in (aten.as_strided, aten.as_strided_) and args[0].storage_offset():
        return f"counts from the start of a tensor's storage, in {func}"
    if draws.is_draw(func, args, kwargs):
        return draws.obstacle(func, args, kwargs)
    declared = func in _UNSAFE_VIEWS or any(each.alias_info for each in func._schema.returns)
    if not declared and {*map(memory_of, made)} & {*map(memory_of, _tensors((args, kwargs)))}:
        return f"gets a view from {func}, which does not declare one"
    return None


class HostReads(TorchFunctionMode):
    """Tells a Recorder of the reads that no ATen op shows, such as `tolist`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self.recorder
        ours = [kind for kind in types if issubclass(kind, ShardedTensor | PartialTensor)]
        if ours and torch._C._is_torch_function_enabled():
            # Torch would turn this mode off for the whole of the implementation.
            outer, recorder.call = recorder.call, recorder.call or op_name(func)
            try:
                with self:
                    return ours[0].__torch_function__(func, types, args, kwargs)
            finally:
                recorder.call = outer
        name = getattr(func, "__name__", "")
        lists = [x for x in args if isinstance(x, list | tuple)] if func in _CONSTRUCTORS else []
        splits_at_values = name == "tensor_split" and len(_tensors((args, kwargs))) > 1
        if name in _READS or _tensors(lists) or splits_at_values:
            recorder.refuse(f"needs a tensor's values on the host, in {name}")
        return func(*args, **kwargs)
