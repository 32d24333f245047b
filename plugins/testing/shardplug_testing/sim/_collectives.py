"""The backend "simccl", which has NCCL's collectives and NCCL's limits.

Torch sends a process group's calls through the dispatcher, so they are kernels like any other.
Each is one exchange of host memory over a gloo backend that the group keeps for the device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from shardplug.rules import tensors_in
from shardplug_testing.sim import _memory, _queue
from shardplug_testing.sim._kernels import in_a_kernel, register
from shardplug_testing.sim._memory import CPU, mapped

_KINDS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"]
_KINDS += ["gather", "scatter", "barrier"]
_BYTES = (torch.float8_e4m3fn, torch.float8_e5m2)  # NCCL moves these, and cannot always sum them
_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, *_BYTES]
_DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
_SHORT = 8192  # bytes
_Op: Any = dist.ReduceOp.RedOpType
_REDUCTIONS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    _Op.SUM: torch.add,
    _Op.AVG: torch.add,
    _Op.PRODUCT: torch.mul,
    _Op.MIN: torch.minimum,
    _Op.MAX: torch.maximum,
}


class _HostCollective:
    """One collective on host tensors. Each method is the c10d op of its name."""

    def __init__(self, backend: Any, arguments: dict[str, Any]) -> None:
        self.backend, self.rank, self.size = backend, backend.rank(), backend.size()
        self.arguments, self.root = arguments, arguments.get("root_rank")

    def allreduce_(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            self._reduce("all_reduce", x, [x] * self.size, x.nbytes)

    allreduce_coalesced_ = allreduce_

    def reduce_(self, tensors: list[Tensor]) -> None:
        (x,) = tensors
        self._reduce(
            "reduce", x if self.rank == self.root else x.clone(), [x] * self.size, x.nbytes
        )

    def reduce_scatter_(self, outs: list[Tensor], runs: list[list[Tensor]]) -> None:
        self._reduce("reduce_scatter", outs[0], runs[0])

    def _reduce_scatter_base_(self, out: Tensor, x: Tensor) -> None:
        self._reduce("reduce_scatter", out, self._runs(x))

    def reduce_scatter_tensor_coalesced_(self, outs: list[Tensor], xs: list[Tensor]) -> None:
        for out, x in zip(outs, xs, strict=True):
            self._reduce_scatter_base_(out, x)

    def allgather_(self, outs: list[list[Tensor]], xs: list[Tensor]) -> None:
        self._exchange("all_gather", outs[0], xs * self.size, xs[0].nbytes)

    def _allgather_base_(self, out: Tensor, x: Tensor) -> None:
        self.allgather_([self._runs(out)], [x])

    def allgather_into_tensor_coalesced_(self, outs: list[Tensor], xs: list[Tensor]) -> None:
        for out, x in zip(outs, xs, strict=True):
            self._allgather_base_(out, x)

    def alltoall_(self, outs: list[Tensor], xs: list[Tensor]) -> None:
        self._exchange("all_to_all", outs, xs)

    def alltoall_base_(self, out: Tensor, x: Tensor) -> None:
        sizes = self.arguments["output_split_sizes"], self.arguments["input_split_sizes"]
        self.alltoall_(self._runs(out, sizes[0]), self._runs(x, sizes[1]))

    def broadcast_(self, tensors: list[Tensor]) -> None:
        (x,) = tensors
        runs = [x if self.rank == self.root else x.new_empty(0)] * self.size
        self._exchange("broadcast", self._at_root(x), runs, runs[0].nbytes)

    def gather_(self, outs: list[list[Tensor]], xs: list[Tensor]) -> None:
        rooms = outs[0] if self.rank == self.root else [xs[0].new_empty(0)] * self.size
        self._exchange("gather", rooms, self._at_root(xs[0]))

    def scatter_(self, outs: list[Tensor], xs: list[list[Tensor]]) -> None:
        runs = xs[0] if self.rank == self.root else [outs[0].new_empty(0)] * self.size
        self._exchange("scatter", self._at_root(outs[0]), runs)

    def barrier(self, x: Tensor) -> None:
        nothing = [x.new_empty(0)] * self.size
        self._exchange("barrier", nothing, nothing)
        _queue.wait("barrier")

    def _at_root(self, x: Tensor) -> list[Tensor]:
        return [x if rank == self.root else x.new_empty(0) for rank in range(self.size)]

    def _runs(self, x: Tensor, rows: Sequence[int] = ()) -> list[Tensor]:
        if not rows and x.numel() % self.size:
            raise ValueError(f"{x.numel()} elements cannot be shared by {self.size} ranks equally")
        return list(x.split(list(rows)) if rows else x.view(self.size, x.numel() // self.size))

    def _reduce(self, kind: str, out: Tensor, runs: list[Tensor], sent: int | None = None) -> None:
        """Combine the ranks' runs in their own dtype, so that each step rounds as on a GPU."""
        op = _Op(self.arguments["reduce_op"].op())
        if op not in _REDUCTIONS or out.dtype in _BYTES:
            raise TypeError(f"simccl, like NCCL, cannot reduce {out.dtype} by {op.name}")
        terms = list(out.new_empty(self.size, *out.shape))
        self._exchange(kind, terms, runs, sent)
        total = functools.reduce(_REDUCTIONS[op], terms)
        out.copy_(total / self.size if op == _Op.AVG else total)

    def _exchange(
        self, kind: str, rooms: list[Tensor], runs: list[Tensor], sent: int | None = None
    ) -> None:
        """Send rank i the i-th run, and fill the i-th room with what it sends."""
        dtype, sizes = runs[0].dtype, [x.nbytes for x in runs]
        for activity in _queue.records:
            entry = _queue.Collective(kind, dtype, sum(sizes) if sent is None else sent)
            activity.collectives.append(entry)
        expected, data = [x.nbytes for x in rooms], list(map(_as_bytes, runs))
        header = [_KINDS.index(kind), _DTYPES.index(dtype), *sizes, *expected]
        # Gloo aborts if sizes differ, so packets of one size go first. Short runs ride in them.
        start = 8 * len(header)
        packets = torch.zeros(self.size, start + _SHORT, dtype=torch.uint8, device=CPU)
        packets[:, :start].view(torch.int64).copy_(torch.tensor(header, device=CPU))
        for packet, run in zip(packets, data, strict=True):
            packet[start : start + len(run)] = run[:_SHORT]
        lengths = [start + _SHORT] * self.size
        theirs = self._swap(packets.flatten(), lengths, lengths)
        headers = [packet[:start].view(torch.int64).tolist() for packet in theirs]
        _compare(headers)
        arrived = [packet[start:] for packet in theirs]
        if any(size > _SHORT for each in headers for size in each[2:]):
            arrived = self._swap(torch.cat(data), sizes, expected)
        for room, run in zip(rooms, arrived, strict=True):
            _as_bytes(room).copy_(run[: room.nbytes])

    def _swap(self, data: Tensor, sizes: list[int], expected: list[int]) -> list[Tensor]:
        arrived = data.new_empty(sum(expected))
        self.backend.alltoall_base(arrived, data, expected, sizes, dist.AllToAllOptions()).wait()
        return list(arrived.split(expected))


def _compare(headers: list[list[int]]) -> None:
    """Raise on every rank unless their calls match. NCCL would hang, or give wrong values."""
    ranks = len(headers)
    sent, expected = ([x[start : start + ranks] for x in headers] for start in (2, 2 + ranks))
    arriving = [list(column) for column in zip(*sent, strict=True)]
    if arriving != expected or any(x[:2] != headers[0][:2] for x in headers):
        calls = (
            f"rank {rank} is in {_KINDS[kind]} of {_DTYPES[dtype]}, sends {sent[rank]} bytes and "
            f"expects {expected[rank]}"
            for rank, (kind, dtype, *_) in enumerate(headers)
        )
        raise RuntimeError(f"the ranks' collectives do not match: {'; '.join(calls)}")


def _as_bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _to_host(x: Tensor) -> Tensor:
    if not _memory.is_on_device(x):
        raise ValueError(f"simccl takes only tensors on the device, but one is on {x.device}")
    if not x.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if x.dtype not in _DTYPES:
        raise TypeError(f"simccl, like NCCL, does not support {x.dtype}")
    return _memory.on_host(x)


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    schema = getattr(torch.ops.c10d, name).default._schema
    names = [x.name for x in schema.arguments]
    arguments = dict(zip(names, args, strict=False), **kwargs)
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    call = _HostCollective(group._get_backend(_memory.device()), arguments)
    with in_a_kernel():
        tensors = mapped(_to_host, args[: names.index("process_group")])

    def step() -> None:
        with torch.inference_mode(), in_a_kernel():
            getattr(call, name)(*tensors)

    _queue.launch(name)
    _queue.before_writing([*tensors_in(tensors[0])])
    step()
    for graph in _queue.capturing:
        graph.steps.append(step)
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result([*tensors_in(args[0])])
    work = _create_work_from_future(done).boxed()
    return work if len(schema.returns) == 1 else (args[0], work)


def _unsupported(*args: Any) -> None:
    raise NotImplementedError("simccl has collectives, but no send and recv")


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = dict.fromkeys(("send", "recv_"), _unsupported)
    for name in vars(_HostCollective):
        if not name.startswith("__") and hasattr(torch.ops.c10d, name):
            kernels[name] = functools.partial(_run, name)
    register("c10d", kernels)
    dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim"])
