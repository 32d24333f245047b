"""The ops in `csrc/kernels.cpp`, and all-reduces that go from compiled code to the transport."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import CppCodeCache
from torch._library.effects import EffectType

from shardplug import Group, groups_in_use
from shardplug_compile.rehearsal import Recording

_library = torch.library.Library("shardplug_compile", "FRAGMENT")
for _schema, _meta in {
    "all_reduce(Tensor term, Tensor route)": lambda term, _: term.new_empty(term.shape),
    "linear(Tensor input, Tensor weight)": lambda x, weight: x.new_empty(len(x), len(weight)),
    "attend(Tensor q, Tensor k, Tensor v, Tensor mask)": lambda q, *_: q.new_empty(q.shape),
}.items():
    _name = _library.define(f"{_schema} -> Tensor", tags=[torch.Tag.needs_contiguous_strides])
    _library.impl(_name, _meta, "Meta")
_library._register_effectful_op("shardplug_compile::all_reduce", EffectType.ORDERED)


@functools.cache
def kernels() -> Any:
    """The namespace of the ops. The first call builds them, unless inductor's cache has them."""
    source = Path(__file__).with_name("csrc").joinpath("kernels.cpp").read_text()
    if CppCodeCache.load(source).register_kernels():
        raise RuntimeError("torch refused the kernels of shardplug_compile")
    return torch.ops.shardplug_compile


class AllReduces:
    """A recording's all-reduces of one group and dtype. The group is told of them around a run."""

    def __init__(self, group: Group, function: tuple[int, int, int]) -> None:
        self.forward, self.backward = list[int](), list[int]()  # the bytes of each
        self._group, self._failed = group, ctypes.c_int64()
        self._transport = group.transport  # the function's context must stay alive
        addresses = group.before_native_calls(), ctypes.addressof(self._failed)
        with torch.inference_mode(False):
            self.route = torch.tensor([*function, *addresses], device="cpu")

    def before(self) -> None:
        self._group.before_native_calls()

    def after(self, sent: Sequence[int]) -> None:
        self._group.after_native_calls(sent, bool(self._failed.value))


def bypass_python(recording: Recording) -> list[AllReduces]:
    """Rewrite a recording's all-reduces, wherever the transport has a C function for them."""
    groups = {group.name: group for group in groups_in_use().values()}
    nodes: dict[Any, list[Any]] = {}
    for graph in recording.graphs():
        for node in graph.find_nodes(
            op="call_function", target=torch.ops.shardplug.all_reduce.default
        ):
            term, name = node.args
            if term.meta["device"].type == "cpu" and name in groups:
                nodes.setdefault((groups[name], term.meta["like"].dtype), []).append(node)
    found = []
    for (group, dtype), calls in nodes.items():
        if function := group.transport.native_all_reduce(dtype):
            found.append(each := AllReduces(group, function))
            routes = recording.add_constant(each.route)
            for node in calls:
                term = node.args[0]
                sent = each.forward if node.graph is recording.forward else each.backward
                sent.append(term.meta["like"].nbytes)
                node.target, node.args = kernels().all_reduce.default, (term, routes[node.graph])
    return found
