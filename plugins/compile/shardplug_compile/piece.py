"""One section of the dense program, as it runs on this rank for one layout of each input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import rules
from shardplug_compile import backend, decoding, native
from shardplug_compile.borders import alias, groups_among, local_tensor
from shardplug_compile.rehearsal import Recording

_as_local = torch._C.DisableTorchFunctionSubclass
_stride = torch._C.TensorBase.stride


class Piece:
    """Runs a recording in place of the graph that it was made from."""

    def __init__(
        self, recording: Recording, inputs: Sequence[Tensor], options: dict[str, Any]
    ) -> None:
        self.failure: Exception | None = None
        """Why the compiler gave up. The recorded ops then run one by one, as on the other ranks."""
        self._recording, self._groups = recording, groups_among(inputs)
        self._views = [rules.View(each, alias) if each else None for each in recording.layouts]
        self._uses_inductor = backend.uses_inductor(options)
        # After its first call, inductor's code only takes a tensor's address, so it needs no alias.
        self._takes_shards = False
        self._all_reduces: list[native.AllReduces] = []
        with _as_local():
            self._strides = list(map(_stride, inputs))
            # Compiling rewrites the recording to kernels that only compiled code can call.
            as_recorded, constants = backend.as_module(recording), list(recording.constants)
            try:
                self._run = self._compile(inputs, options)
            except Exception as error:
                self._run, self.failure, self._all_reduces = as_recorded, error, []
                recording.constants, self._uses_inductor = constants, False

    def _compile(self, inputs: Sequence[Tensor], options: dict[str, Any]) -> backend.Compiled:
        recording = self._recording
        if self._uses_inductor and any(x.is_cpu for x in inputs):
            self._all_reduces = native.bypass_python(recording)
            for graph in recording.graphs():
                decoding.speed_up(graph)
        return backend.compile_recording(recording, [*inputs, *recording.constants], options)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        recording, tracked = self._recording, self._recording.backward is not None
        with _as_local(), torch._C._DisableAutocast():
            if self._takes_shards and not torch.is_grad_enabled():
                new = self._call(inputs)
            else:
                with torch.set_grad_enabled(tracked):
                    new = self._call([local_tensor(x) for x in inputs])
                self._takes_shards = self._uses_inductor and not tracked
        for at in recording.written:
            rules.note_write(inputs[at])
        return list(map((*inputs, *new).__getitem__, recording.results))

    def _call(self, local: Sequence[Tensor]) -> Sequence[Tensor]:
        recording, given = self._recording, local
        # A layout does not fix its shard's strides, which the compiled code takes for granted.
        if list(map(_stride, local)) != self._strides:
            local = list(map(_with_strides, local, self._strides))
        for each in self._all_reduces:
            each.before()
        try:
            new = self._run(*local, *recording.constants)
        except Exception:
            for each in self._all_reduces:  # a failed one leaves values on which a check may trip
                each.after(())
            raise
        for each in self._all_reduces:
            each.after(each.forward)
        for at in () if local is given else recording.written:
            given[at].copy_(local[at])
        if recording.backward is not None:
            self._follow_backward(new[recording.differentiable.index(True)].grad_fn)
        if any(self._views):
            return [view(x) if view else x for view, x in zip(self._views, new, strict=True)]
        return new

    def _follow_backward(self, node: Any) -> None:
        """Do for the backward graph what `_call` does for the forward one."""
        if self._groups:
            node.shardplug_group = self._groups[0]  # an error in it must reach the peers
        for each in self._all_reduces:
            if each.backward:
                node.register_prehook(lambda _, each=each: each.before())
                node.register_hook(lambda *_, each=each: each.after(each.backward))


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    dims = zip(x.shape, x.stride(), strides, strict=True)
    if not x.numel() or all(size == 1 or has == wants for size, has, wants in dims):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
