"""The private names of torch that the core calls. Those that it wraps are in `_patches`."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch import Tensor
from torch._library import custom_ops
from torch._library.effects import EffectType
from torch._prims_common import canonicalize_dim
from torch.autograd import forward_ad, function
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils, _python_dispatch, checkpoint

# Inside this context a ShardedTensor is just its local tensor.
as_local: Any = torch._C.DisableTorchFunctionSubclass
with_dispatch: Any = torch._C._EnableTorchFunction
dispatching: Callable[[], bool] = torch._C._is_torch_function_enabled
profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
# A dispatch mode, such as selective checkpointing's, sees each op's result and may keep it.
has_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
has_function_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
wrap_dim: Callable[[int, int], int] = canonicalize_dim  # with the dense error for a bad dim
_in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
# It grows with each backward pass, and is -1 outside one.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
# Whether the current backward pass reaches a node of the graph.
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
TensorBase: Any = torch._C.TensorBase
# Some gradients, such as that of `sgn`, are zeros that have no memory.
is_lazy_zeros: Callable[[Tensor], bool] = TensorBase._is_zerotensor

# Optimizers and gradient clipping default to foreach ops only for the classes in these lists.
FOREACH_TYPES: tuple[Any, ...] = _foreach_supported_types, _foreach_utils._foreach_supported_types

# The `ctx` of a custom Function, which is also its node in the autograd graph.
FunctionNode: Any = function.BackwardCFunction

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """A context in which no dispatch mode is active. Torch's own is slow even if there is none."""
    if has_dispatch_modes():
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """A context for bookkeeping that no function or dispatch mode sees. Tensors are local in it."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def version(tensor: Tensor) -> int | None:
    """How often autograd has seen the tensor written. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def swap_contents(one: Tensor, other: Tensor) -> None:
    """Exchange two tensors' data and autograd history. The Python objects stay who they are."""
    torch._C._swap_tensor_impl(one, other)
    with as_local():
        # Each object keeps its dicts of hooks. Assigning them connects them to its new data.
        for tensor in (one, other):
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (hooks := getattr(tensor, name)) is not None:
                    setattr(tensor, name, hooks)


def has_hooks(tensor: Tensor) -> bool:
    """Whether gradient hooks are registered on the tensor."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def run_last(node: Any) -> None:
    """Have the engine run a custom Function's node only when no other node is ready."""
    node._set_sequence_nr(0)


def accumulates(accumulator: Any) -> bool:
    """Whether this backward pass adds to the `.grad` of the leaf that has this node."""
    try:
        return will_run(accumulator)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return False


def owns_memory(tensor: Tensor) -> bool:
    """Whether a tensor has memory of torch's own, and no other tensor or view shares that."""
    storage = tensor.untyped_storage()  # which counts as the second user
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2


def replaying_views() -> Any:
    """A context whose views get their gradient by their own op, even once the base is written."""
    return torch.autograd._force_original_view_tracking(True)


def in_transform() -> bool:
    """Whether forward-mode autograd or a `torch.func` transform is at work."""
    return forward_ad._current_level >= 0 or _in_torch_func()


def autograd_is_on() -> bool:
    """Whether autograd is at work in any form."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or _in_torch_func()


def is_backward_kernel(func: Any) -> bool:
    """Whether this is a kernel of a built-in backward, which a dispatch mode is passing on."""
    if type(func) is not torch._ops.OpOverload or func.namespace != "aten":
        return False
    node = torch._C._current_autograd_node()
    in_mode = _python_dispatch.is_in_torch_dispatch_mode()
    return in_mode and node is not None and not isinstance(node, FunctionNode)


def ends_recomputation(error: BaseException) -> bool:
    """Whether this is how a checkpoint stops its function, once that has saved all it needs."""
    return isinstance(error, checkpoint._StopRecomputationError)


def mode_may_replay() -> bool:
    """Whether a dispatch mode may keep ops' results to reuse, as in selective checkpointing."""
    hooks = has_dispatch_modes() and torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and not is_recording()  # which must see every op


def is_recording() -> bool:
    """Whether a dispatch mode says that it is writing the ops into a graph."""
    modes = _python_dispatch._get_current_dispatch_mode_stack() if has_dispatch_modes() else ()
    return any(getattr(mode, "records_graph", False) for mode in modes)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """A context in which autograd keeps what it saves, even inside a checkpoint."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(False):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def keep_in_order(library: Any, op: Any) -> None:
    """Make an op an effect, which compilers run once and in the program's order."""
    library._register_effectful_op(op, EffectType.ORDERED)


def new_group(ranks: list[int], name: str, **options: Any) -> Any:
    """A process group that only its own ranks make, who meet in the store under `name`.

    Torch would derive the name from this process's count of groups, which may differ between the
    ranks. From torch 2.14 on it would also raise that count, and so upset later calls on all ranks.
    """
    if ranks != sorted(ranks):  # a torch that lacks this option never has such a list
        options["sort_ranks"] = False
    c10d: Any = torch.distributed.distributed_c10d
    original, c10d._process_group_name = c10d._process_group_name, lambda *_, **__: name
    try:
        return c10d.new_group(ranks, use_local_synchronization=True, **options)
    finally:
        c10d._process_group_name = original


def parameter_ids(root: torch.nn.Module) -> set[int]:
    """The ids of a module's parameters."""
    return set(map(id, parameter_slots(root)))


def parameter_slots(root: torch.nn.Module) -> list[Tensor | None]:
    """A module's parameters, with repeats and Nones, in a tenth of the time of `parameters()`."""
    modules, seen, parameters = list[Any]([root]), set[Any]([None]), list[Any]()
    for module in modules:
        if module not in seen:
            seen.add(module)
            modules += module._modules.values()
            parameters += module._parameters.values()
    return parameters


def is_under_fsdp(root: torch.nn.Module) -> bool:
    """Whether either version of torch's FSDP manages some part of a module."""
    return any("_is_fsdp_managed_module" in vars(module) for module in root.modules())


# The argument that each of these Python functions forgets to pass to `__torch_function__`.
DROPPED: dict[Any, str] = {
    torch.nn.functional.l1_loss: "weight",
    torch.chain_matmul: "out",
    Tensor.dim_order: "ambiguity_check",
}


def with_dropped(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` and the argument that `func` dropped, which is read from its running frame."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not func.__code__:
        frame = frame.f_back
    value = frame and frame.f_locals.get(DROPPED[func])
    return kwargs if value is None else {**kwargs, DROPPED[func]: value}


@functools.cache
def python_body(func: Any) -> Callable[..., Any]:
    """A Python function of torch's without its own dispatch. What it calls still dispatches."""
    # torch.overrides.redispatch_function does this, but not in every release that we support.
    names = {**func.__globals__, **dict.fromkeys(_CHECKS, lambda *_: False)}
    if "torch" in names and "overrides" in func.__code__.co_names:
        names["torch"] = _TorchWithoutDispatch()
    body = types.FunctionType(
        func.__code__, names, func.__name__, func.__defaults__, func.__closure__
    )
    body.__kwdefaults__ = func.__kwdefaults__
    return body


class _TorchWithoutDispatch:
    """Stands for `torch` in functions that spell the check `torch.overrides.has_torch_function`."""

    overrides = types.SimpleNamespace(**dict.fromkeys(_CHECKS, lambda *_: False))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def schemas(op: Any) -> list[torch.FunctionSchema]:
    """The overloads of a torch.library op, or of the ATen op behind a builtin or method."""
    if isinstance(op, custom_ops.CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverload):
        return [op._schema]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return list(op._schemas.values())
    if is_builtin(op):
        return torch._C._jit_get_schemas_for_operator(f"aten::{op.__name__}")
    return []


def is_library_op(op: Any) -> bool:
    """Whether `op` is called through `torch.ops`, so that its schema describes it exactly."""
    kinds = custom_ops.CustomOpDef, torch._ops.OpOverload, torch._ops.OpOverloadPacket
    return isinstance(op, kinds)


def is_torchs_own(op: Any) -> bool:
    """Whether `op` is one of torch's Python or builtin functions, and so keeps its conventions."""
    module = getattr(op, "__module__", None) or ""
    return is_builtin(op) or (module.partition(".")[0] == "torch" and not is_library_op(op))


def is_builtin(op: Any) -> bool:
    """Whether `op` is written in C++, so that torch's own parser reads its arguments."""
    return isinstance(op, types.BuiltinFunctionType | types.MethodDescriptorType)


def custom_op_spellings(op: Any) -> tuple[Any, ...]:
    """The overload, packet and `custom_op` object that all call one torch.library op."""
    if not is_library_op(op):
        return ()
    if isinstance(op, custom_ops.CustomOpDef):
        op = op._opoverload
    packet = op.overloadpacket if isinstance(op, torch._ops.OpOverload) else op
    if len(packet.overloads()) > 1:
        return (op,)
    overload = getattr(packet, packet.overloads()[0])
    definition = custom_ops.OPDEFS.get(overload._name)
    return (overload, packet) if definition is None else (overload, packet, definition)


_on_import: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Apply `action` to a module that is too slow to import just in case."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _on_import:
        sys.meta_path.insert(0, types.SimpleNamespace(find_spec=_find_spec))
    _on_import.setdefault(name, []).append(action)


def _find_spec(name: str, path: Any, target: Any = None) -> Any:
    spec: Any = PathFinder.find_spec(name, path) if name in _on_import else None
    if spec is not None:
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: [f(module) for f in (run, *_on_import[name])]
    return spec


# Functions that read facts which are the same for a local tensor and the whole.
LOCAL_FACTS = (
    Tensor._is_view,
    Tensor._is_zerotensor,
    torch._has_compatible_shallow_copy_type,
    torch._is_functional_tensor,
)
