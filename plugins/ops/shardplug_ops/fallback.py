"""What an op with no implementation does: gather its operands and run whole on every rank."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shardplug
from shardplug import Layout, ShardedTensor, full_tensor, rules
from shardplug.errors import UnsupportedOpError
from shardplug_ops._family import Op
from shardplug_ops._shapes import even_layout, sharded_layout


def gather_and_run(func: Op, args: Any, kwargs: dict[str, Any], process_group: Any) -> Any:
    """The dense op's result. Gradients, writes to operands and views of them all stay right."""
    tensors = rules.tensors_in((args, kwargs))
    sharded = {id(x): x for x in tensors if isinstance(x, ShardedTensor)}
    rules.announce_fallback(shardplug.op_name(func), sum(x.nbytes for x in sharded.values()))
    copies = {key: _Copy(x) for key, x in sharded.items()}

    def whole(x: Tensor) -> Tensor:
        return copies[id(x)].whole if id(x) in copies else x

    dense_args, dense_kwargs = rules.map_tensors(whole, (args, kwargs))
    if func is dist.irecv:
        raise UnsupportedOpError("irecv cannot write a sharded tensor later. Use recv")
    result = func(*dense_args, **dense_kwargs)
    if isinstance(result, dist.Work) and func is not dist.isend:
        result.wait()  # what a collective writes later would not reach the shards
    for copy in copies.values():
        copy.check(func)
    # Operands may share memory, and one that was only read must not undo a write to another.
    for copy in sorted(copies.values(), key=_Copy.was_written):
        copy.write_back()

    def returned(out: Tensor) -> Tensor:
        copy = next((copy for copy in copies.values() if copy.holds(out)), None)
        if copy is None:
            return out
        return copy.source if out is copy.whole else copy.view(out, shardplug.op_name(func))

    return rules.map_tensors(returned, result)


class _Copy:
    """A sharded operand, gathered."""

    def __init__(self, source: ShardedTensor) -> None:
        self.source, self.layout = source, sharded_layout(source)
        tracked = torch.is_grad_enabled()
        # Outside inference mode, so that writes to it are counted.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            self.whole = full_tensor(source)
        self.version, self.grad_fn = self.whole._version, self.whole.grad_fn
        self.form = self._form()

    def _form(self) -> Any:
        whole = self.whole
        return whole.shape, whole.stride(), whole.untyped_storage(), whole.storage_offset()

    def holds(self, out: Tensor) -> bool:
        if out.layout is not torch.strided:
            return False
        return out.untyped_storage() is self.whole.untyped_storage()

    def check(self, func: Op) -> None:
        if self._form() != self.form:
            raise UnsupportedOpError(
                f"{shardplug.op_name(func)} changes a tensor's shape or memory in place, which a "
                "sharded tensor cannot follow. Use an op that returns a new tensor"
            )

    def was_written(self) -> bool:
        return self.whole._version != self.version

    def write_back(self) -> None:
        if self.was_written():
            # A write that autograd did not follow, as under no_grad, must not be followed here.
            written = self.whole.grad_fn is not self.grad_fn
            with torch.set_grad_enabled(written and torch.is_grad_enabled()):
                self.source.copy_(self.whole)
        elif not self.whole.is_meta:
            # Some kernels, such as batch norm, write without counting it.
            mine = shardplug.to_local(self.whole.detach(), self.layout)
            local = shardplug.to_local(self.source.data, self.layout)
            if _may_differ(local, mine):
                local.copy_(mine)

    def view(self, out: Tensor, name: str) -> Tensor:
        """Stand in for a view of the operand."""
        group = self.layout.groups[0]
        layout = Layout.owned((), 0, group)
        if out.ndim:
            layout = even_layout(out.shape, 0, group)
        copy = shardplug.from_layout(shardplug.to_local(out, layout), layout)
        place = out.shape, out.stride(), out.storage_offset()
        same_kind = out.dtype == self.whole.dtype and not (out.is_conj() or out.is_neg())
        write = functools.partial(_write_through, self.source, place)
        return rules.guarded_copy(copy, self.source, name, write if same_kind else None)


def _may_differ(local: Tensor, values: Tensor) -> bool:
    """To look would make the host wait for an accelerator, so there it is any that takes writes."""
    if rules.is_readable(local):
        return not bool(((values == local) | (values != values)).all())
    expanded = any(n > 1 and not step for n, step in zip(local.shape, local.stride(), strict=True))
    return not expanded and (torch.is_inference_mode_enabled() or not local.is_inference())


def _write_through(base: Tensor, place: Any, copy: Tensor) -> None:
    whole = full_tensor(base)
    whole.as_strided(*place).copy_(full_tensor(copy))
    base.copy_(whole)
