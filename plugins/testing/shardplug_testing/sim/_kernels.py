"""The device's kernels: each is the CPU's kernel, run on the memory under the device's tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from shardplug.rules import tensors_in
from shardplug_testing.sim import _memory, _queue, _rules
from shardplug_testing.sim._memory import CPU, CPU_KEY, is_on_device, mapped
from shardplug_testing.sim._module import generator

_KEY = "PrivateUse1"
# These have one kernel for all devices, which would look for a C++ backend's helpers.
_GENERIC = {"copy_", "_to_copy", "convolution", "convolution_backward"}
_ONLY_METADATA = {"set_", "is_set_to"}
_NO_LAUNCH = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}

_libraries: list[torch.library.Library] = []  # a library takes its kernels away when it is freed


def register_fallback(kernel: Callable[..., Any], key: str = _KEY) -> None:
    _libraries.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(kernel, key)


def register(space: str, kernels: Mapping[str, Callable[..., Any]], key: str = _KEY) -> None:
    _libraries.append(library := torch.library.Library(space, "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, allow_override=True)


def install() -> None:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels: dict[str, Callable[..., Any]] = {}
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        wanted = space == "aten" and (has(full_name, "CPU") or name.split(".")[0] in _GENERIC)
        if wanted and not has(full_name, "CompositeImplicitAutograd"):
            kernels[name] = functools.partial(_run_aten, name)
    del kernels["_fused_sdp_choice"]  # it would choose a kernel that only the CPU has
    register("aten", kernels)
    register("aten", {"_pin_memory": lambda tensor, device=None: tensor.clone()}, "CPU")
    register_fallback(_run)


@contextlib.contextmanager
def in_a_kernel() -> Iterator[None]:
    """Hide a kernel's own calls from tensor subclasses, autograd and autocast."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


def _run_aten(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(aten_op(name), *args, **kwargs)


@functools.cache
def aten_op(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(op)(args, kwargs)


class _Kernel:
    """One op on the device."""

    def __init__(self, op: OpOverload) -> None:
        parameters = op._schema.arguments
        self.op, self.name = op, op._opname
        self.names = [x.name for x in parameters]
        self.written = [x.name for x in parameters if x.alias_info and x.alias_info.is_write]
        self.draws = torch.Tag.nondeterministic_seeded in op.tags
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.tensors = [x.name for x in parameters if str(x.type) == "Tensor" and not takes_numbers]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with in_a_kernel():
            if self.op.is_view or self.name in _ONLY_METADATA:
                return self.op.redispatch(CPU_KEY, *args, **kwargs)
            arguments = dict(zip(self.names, args, strict=False), **kwargs)
            self._wrap_numbers(arguments)
            written = [*tensors_in([arguments.get(name) for name in self.written])]
            if self.op.namespace == "aten":
                _rules.apply(self.name, arguments, written)
            if self.name not in _NO_LAUNCH:
                _queue.launch(self.name)
            return self._on_host(arguments, len(args), written)

    def _wrap_numbers(self, arguments: dict[str, Any]) -> None:
        """A number that torch wrapped in a tensor reaches a Python kernel as a number again."""
        for name in self.tensors:
            if isinstance(number := arguments[name], int | float | complex):
                other = next(tensors_in(arguments), number)
                dtype = torch.result_type(other, number)
                arguments[name] = torch.tensor(number, dtype=dtype, device=CPU)

    def _on_host(self, arguments: dict[str, Any], positional: int, written: list[Tensor]) -> Any:
        hosts: dict[int, Tensor] = {}
        originals: dict[int, Tensor] = {}

        def down(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in hosts:
                    host = _memory.on_host(value) if is_on_device(value) else value
                    hosts[id(value)], originals[id(host)] = host, value
                return hosts[id(value)]
            return CPU if isinstance(value, torch.device) and value.type == "sim" else value

        def up(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return originals[id(value)] if id(value) in originals else _memory.on_device(value)

        items = [(name, mapped(down, value)) for name, value in arguments.items()]
        args, kwargs = [value for _, value in items[:positional]], dict(items[positional:])
        _queue.before_writing([hosts[id(x)] for x in written if x.numel()])
        result = self._compute(args, kwargs)
        for graph in _queue.capturing:
            graph.steps.append(functools.partial(self._repeat, args, kwargs, result))
        for tensor in filter(is_on_device, written):  # the kernel may have resized them
            _memory.point(tensor, hosts[id(tensor)])
        leaves = (target := arguments.get("device")) is not None and target.type != "sim"
        return result if leaves else mapped(up, result)

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with generator.drawing() if self.draws else contextlib.nullcontext():
                return self.op(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if self.name not in _rules.CHECK_ON_DEVICE:
                raise
            # If the call is fine on meta tensors, then the fault is in the values.
            try:
                result = self._zeros(args, kwargs)
            except Exception:
                raise error from None
            _queue.fail(str(error))
            return result

    def _zeros(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A result of the right shape, from the op on meta tensors."""
        if self.name == "_assert_async":
            return None
        originals: dict[int, Tensor] = {}

        def to_meta(x: Any) -> Any:
            if not isinstance(x, Tensor) or (x.dtype is torch.bool and "index" in self.name):
                return x  # a mask's values decide the result's shape
            originals[id(meta := x.to("meta"))] = x
            return meta

        def back(x: Tensor) -> Tensor:
            return originals[id(x)] if id(x) in originals else torch.zeros_like(x, device=CPU)

        metas = mapped(to_meta, args), {name: mapped(to_meta, x) for name, x in kwargs.items()}
        return mapped(back, self.op(*metas[0], **metas[1]))

    def _repeat(self, args: list[Any], kwargs: dict[str, Any], first: Any) -> None:
        """Run again for a graph, into the memory of the first result."""
        with torch.inference_mode(), in_a_kernel():
            again = self._compute(args, kwargs)
            for old, new in zip(tensors_in(first), tensors_in(again), strict=True):
                if old is not new:
                    old.copy_(new)


_kernel = functools.cache(_Kernel)
