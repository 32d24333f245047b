"""A process group, with the transport that serves it."""

import hashlib
import itertools
import json
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardplug import _torch, settings
from shardplug._collectives import agreement, ops
from shardplug._collectives.health import Health
from shardplug._collectives.pending import Pending
from shardplug._collectives.process_group import ProcessGroupTransport
from shardplug._collectives.transport import Transport, Wait
from shardplug._layout.ranks import Ranks
from shardplug._text import format_ranks
from shardplug._torch import profiling
from shardplug.errors import CollectiveError, MismatchError

# What an exchange that only compares the ranks is called in profiles and messages.
_CHECKS = {"all_gather": "check", "all_to_all": "spot_check"}

# One more start waits for the oldest, so that dropped handles cannot pile up their buffers.
_MOST_IN_FLIGHT = 64

_numbers = itertools.count()

observers: list[Any] = []
"""The active Observers, which hear of each collective here and of each call in dispatch."""

requirements: list[Callable[[], None]] = []
"""Checks that must pass before a Group is made, and so before any tensor is sharded."""


class _InFlight(NamedTuple):
    """A collective that has been started and not waited for."""

    turn: int
    transport: Transport
    wait: Wait
    buffers: tuple[Any, ...]
    """Kept alive here, since a transport may hold only their addresses."""


class Group(Ranks):
    """Collectives on plain tensors, with no autograd. `group_of` gives a process group's one.

    Ranks are numbered within the group, sizes count elements, and gathered results are flat.
    Each `start_` method copies its tensor, and returns a `Pending` whose `wait()` gives the result.
    Collectives finish in the order of their calls, so a blocking one first waits for those started.
    """

    def __init__(self, process_group: dist.ProcessGroup, store: dist.Store | None = None) -> None:
        for require in requirements:
            require()
        # Layouts and caches may keep a Group, and must not keep a destroyed group's threads.
        self._process_group = weakref.ref(process_group)
        super().__init__(dist.get_process_group_ranks(process_group), process_group.rank())
        self.health = Health(store or process_group.get_group_store(), self.rank, self.size)
        self._native = ProcessGroupTransport(process_group, self.health.poll)
        self.transport: Transport = self._native
        self.checking = settings.check()
        self.spot_checks: Any = None  # a `SpotChecks`, unless they are off or there is one rank
        self._busy = threading.Lock()
        self._in_flight: deque[_InFlight] = deque()
        self._starting: int | None = None  # the thread whose next collective is only to be started
        self._subgroups: dict[Any, Group] = {}  # this rank's, for each division of the ranks
        self._crosses = weakref.WeakSet[Group]()  # the later axes known to make a mesh with it
        # Torch gives a destroyed group's name to a new one, whose data this must never carry.
        self.name = f"group {next(_numbers)}"
        """What the ops `shardplug::all_reduce` and the rest call this group."""
        ops.groups[self.name] = self

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)}, transport={self.transport.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Group belongs to a running job, and cannot be pickled or copied. For a model that "
            "has one, as after parallelize, save its state_dict()"
        )

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The ranks, as `torch.distributed` knows them."""
        if (process_group := self._process_group()) is None:
            raise CollectiveError(f"the process group of ranks {list(self.ranks)} was destroyed")
        return process_group

    @property
    def position(self) -> tuple[int, int] | None:
        """The collectives and errors so far, equal on ranks that are in step. None if broken."""
        return None if self.health.broken else (self.health.turn, self.health.faults)

    def check_rank(self, name: str, rank: object) -> int:
        """Return `rank`, or raise if it is no rank within the group. `name` is the argument's."""
        if not isinstance(rank, int) or not 0 <= rank < self.size:
            raise ValueError(
                f"{name} must be a rank in the group, 0 to {self.size - 1}, not {rank!r}"
            )
        return rank

    def poll(self, waited: float, absent: Sequence[int] = ()) -> None:
        """For a waiting transport: raises if a peer has failed or `waited` seconds is too long."""
        self.health.poll(waited, absent)

    def give_up(self, reason: str) -> NoReturn:
        """For a transport that cannot go on: break the group on every rank, and raise."""
        self.health.give_up(reason)

    def report_error(self, error: BaseException) -> None:
        """Tell the other ranks that sharded work has raised here, so that they do not wait for it.

        If every rank reports an error, the group stays usable. Dispatch reports those of ops.
        """
        # An error counts once, however many calls it passes through.
        if id(self) not in (reported := vars(error).setdefault("shardplug_recorded", set())):
            reported.add(id(self))
            if not _torch.ends_recomputation(error):
                self.health.record(error)
            elif self.spot_checks:  # it comes in each layer, where the store would be too slow
                self.spot_checks.recomputed()
        for subgroup in self._subgroups.values():  # a peer may be waiting in one of those
            if subgroup is not self:
                subgroup.report_error(error)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks, in place."""
        if not tensor.is_contiguous():
            raise ValueError("all_reduce works in place, so it needs a contiguous tensor")
        if tensor.is_conj() or tensor.is_neg():  # its memory does not hold its values
            tensor.detach().copy_(self.all_reduce(_packed(tensor, tensor.numel())))
        else:
            ops.all_reduce_(tensor.detach() if tensor.requires_grad else tensor, self.name)
        return tensor

    def reduce_scatter(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        """This rank's run of the sum of every rank's flattened tensor."""
        return ops.reduce_scatter(_packed(tensor, self._total(sizes)), sizes, self.name)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Every rank's elements in rank order. `sizes` is needed where their numbers differ."""
        return self._gather(tensor, sizes or [tensor.numel()] * self.size, is_data=True)

    def all_to_all(self, tensor: Tensor, sizes: Sequence[int], out_sizes: Sequence[int]) -> Tensor:
        """Send the i-th run of `tensor` to rank i. Returns the runs that arrive, in rank order."""
        tensor = _packed(tensor, self._total(sizes))
        self._total(out_sizes)  # checks them
        if sizes[self.rank] != out_sizes[self.rank]:
            raise ValueError(
                f"rank {self.rank} sends itself {sizes[self.rank]} elements, "
                f"but expects {out_sizes[self.rank]}"
            )
        return ops.all_to_all(tensor, sizes, out_sizes, self.name)

    def broadcast(self, tensor: Tensor, src_rank: int) -> Tensor:
        """A copy of `src_rank`'s tensor. The others' give only the shape, dtype and device."""
        if src_rank not in range(self.size):
            raise ValueError(f"src_rank is {src_rank!r}, but the group has {self.size} ranks")
        sizes = [tensor.numel() * (rank == src_rank) for rank in range(self.size)]
        mine = tensor if self.rank == src_rank else tensor.new_empty(0)
        return self.all_gather(mine, sizes).view(tensor.shape).detach()

    def start_all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        """Start `all_reduce` on a copy of the tensor, which need not be contiguous."""
        return self._start(self.all_reduce, tensor)

    def start_reduce_scatter(
        self, tensor: Tensor, sizes: Sequence[int], *, copy: bool = True
    ) -> Pending[Tensor]:
        """Start `reduce_scatter`. Without `copy`, the tensor must not be written until the wait."""
        return self._start(self.reduce_scatter, tensor, sizes, in_place=not copy)

    def start_all_gather(
        self, tensor: Tensor, sizes: Sequence[int] | None = None, *, copy: bool = True
    ) -> Pending[Tensor]:
        """Start `all_gather`. Without `copy`, the tensor must not be written until the wait."""
        return self._start(self.all_gather, tensor, sizes, in_place=not copy)

    def start_all_to_all(
        self, tensor: Tensor, sizes: Sequence[int], out_sizes: Sequence[int]
    ) -> Pending[Tensor]:
        """Start `all_to_all`."""
        return self._start(self.all_to_all, tensor, sizes, out_sizes)

    def start_broadcast(self, tensor: Tensor, src_rank: int) -> Pending[Tensor]:
        """Start `broadcast`."""
        return self._start(self.broadcast, tensor, src_rank)

    def before_native_calls(self) -> int:
        """Get ready for compiled code that calls the transport's `native_all_reduce` itself.

        Returns the address of an int64, to which that code adds 1 before each call.
        """
        if self._in_flight:
            self._finish(self.health.turn)
        self.health.begin("all_reduce", count=0)
        return self.health.turn_address

    def after_native_calls(self, sent: Sequence[int], failed: bool) -> None:
        """Raise if one of those calls failed. Otherwise tell the observers of each one's bytes."""
        if failed:
            try:
                self.transport.raise_native_error()
            except BaseException as error:
                self._fail(error, self.transport)
        for observer in observers:
            for nbytes in sent:
                observer.collective(self, "all_reduce", nbytes)

    def broadcast_rng_state(self, src_rank: int, device: torch.device) -> None:
        """Give every rank `src_rank`'s random generator state, on the CPU and on `device`."""
        torch.set_rng_state(self.broadcast(torch.get_rng_state(), src_rank))
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            module.set_rng_state(self.broadcast(module.get_rng_state(device), src_rank), device)

    def exchange_integers(self, values: Sequence[int]) -> Tensor:
        """A table on the CPU, with every rank's integers as a row. All ranks pass as many."""
        with _torch.without_modes():
            mine = torch.tensor(values, dtype=torch.int64, device="cpu")
            return self._gather(mine, [len(values)] * self.size).view(self.size, -1)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which travels as JSON."""
        text = json.dumps(value, default=str).encode()
        with _torch.without_modes():  # it is no part of the program, or of a graph of that
            sizes = self.exchange_integers([len(text)]).view(-1).tolist()
            texts = self._gather(torch.frombuffer(bytearray(text), dtype=torch.uint8), sizes)
            return [json.loads(part.numpy().tobytes()) for part in texts.split(sizes)]

    @contextmanager
    def agreeing(
        self, what: str, *, exact: agreement.ErrorClasses = agreement.ARGUMENT_ERRORS
    ) -> Iterator[dict[str, Any]]:
        """Make a block pass or fail on all ranks together.

        An error in the block is raised on every rank, with its class. On the other ranks it is
        also a RuntimeError, unless it is one of `exact`. A difference in what the block puts in
        the dict raises MismatchError. The block may communicate, but only before the point at
        which a rank can fail alone.
        """
        facts: dict[str, Any] = {}
        try:
            yield facts
        except Exception as error:
            if not self.health.broken:
                self._reports({"error": agreement.describe(error)})
            raise
        agreement.judge(what, self._reports({"facts": {"the call": what, **facts}}), exact)

    @contextmanager
    def reporting(self) -> Iterator[dict[str, Any]]:
        """Like `agreeing`, but it sends nothing. The peers learn of an error only if they wait."""
        try:
            yield {}
        except Exception as error:
            self.report_error(error)
            raise

    def _reports(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's report, or none if all are alike, which takes only a digest to see."""
        return [] if self._alike(json.dumps(report, default=str)) else self.exchange(report)

    def _alike(self, text: str) -> bool:
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        with _torch.without_modes():
            mine = torch.frombuffer(bytearray(digest), dtype=torch.uint8)
            return self._gather(mine, [16] * self.size).numpy().tobytes() == digest * self.size

    def _share(self, out: Tensor, copies: Tensor) -> None:
        """Send each rank one of the copies of a spot check's report, and put theirs in `out`.

        It is no all-gather, because a rank that is out of step is most often in one, and gloo
        aborts if two of different sizes meet. This way both wait, and `poll` can explain.
        """
        sizes = [copies.numel() // self.size] * self.size
        self._run("all_to_all", None, out, copies, sizes, sizes)

    def _total(self, sizes: Sequence[int]) -> int:
        if len(sizes) != self.size or min(sizes) < 0:
            raise ValueError(f"expected a size of 0 or more for each of {self.size} ranks: {sizes}")
        return sum(sizes)

    def _room(self, tensor: Tensor, sizes: Sequence[int]) -> int:
        """How many elements to allocate for an all-gather, which may be more than it returns."""
        is_native = self.transport is self._native or not self.transport.accepts(tensor)
        return self._native.room(tensor, sizes) if is_native else sum(sizes)

    def _gather(self, tensor: Tensor, sizes: Sequence[int], is_data: bool = False) -> Tensor:
        total, tensor = self._total(sizes), _packed(tensor, sizes[self.rank])
        if is_data:
            return ops.all_gather(tensor, sizes, self.name)
        self._run("all_gather", None, out := tensor.new_empty(total), tensor, sizes)
        return out

    def _check(self, kind: str, out: Tensor, args: Sequence[Any]) -> None:
        """Raise on every rank unless all are about to run the same collective."""
        with self.agreeing("SHARDPLUG_CHECK") as facts:
            facts["the next collective"] = f"{kind} of {out.dtype}"
            if kind != "all_to_all":
                facts[f"the sizes in {kind}"] = list(args[-1]) if args else out.numel()
        if kind == "all_to_all":
            expected, sent = zip(*self.exchange([list(args[1]), list(args[2])]), strict=True)
            for source, target in itertools.product(range(self.size), repeat=2):
                size, room = sent[source][target], expected[target][source]
                if size != room:
                    raise MismatchError(
                        f"SHARDPLUG_CHECK: in all_to_all, rank {source} sends {size} elements "
                        f"to rank {target}, which expects {room}"
                    )

    def _start(
        self, collective: Callable[..., Tensor], tensor: Tensor, *args: Any, in_place: bool = False
    ) -> Pending[Tensor]:
        """Call one of the blocking methods, but have `_run` leave its collective in flight."""
        # Without a copy, a write before the wait would silently change what the peers receive.
        copy = _packed(tensor, tensor.numel())
        copy = copy.clone() if not in_place and _torch.shares_storage(copy, tensor) else copy
        before = self.health.turn
        # A dispatch mode may read an op's result at once, or trace the op into a graph.
        self._starting = None if _torch.has_dispatch_modes() else threading.get_ident()
        try:
            out = collective(copy, *args)
        finally:
            self._starting = None
        turn = self.health.turn if self.health.turn > before else 0  # 0 if nothing was sent

        def finish() -> Tensor:
            self._finish(turn)
            return out

        return Pending(finish)

    def _finish(self, turn: int) -> None:
        """Wait for the started collectives up to this turn, oldest first."""
        while self._in_flight and (oldest := self._in_flight[0]).turn <= turn:
            self.health.refuse_if_broken()
            if not self._busy.acquire(False):
                self._refuse_second_thread()
            try:
                # The caller's modes may not be those of the start, in which the buffers were made.
                with _torch.without_modes(), torch.inference_mode():
                    oldest.wait()
                self._in_flight.popleft()
            except BaseException as error:
                self._fail(error, oldest.transport)
            finally:
                self._busy.release()

    def _run(self, kind: str, sent: int | None, out: Tensor, *args: Any) -> None:
        """Run any collective. `sent` is in bytes, or None if it only compares the ranks."""
        # It is one function, since every further call would show in a small all-reduce's time.
        if out.is_meta or self.size == 1:
            if args and not out.is_meta:  # on one rank, a collective gives back its input
                out.copy_(args[0].flatten())
            return
        if self.checking and sent is not None:
            self._check(kind, out, args)
        transport = self.transport if self.transport.accepts(out) else self._native
        starts = self._starting and sent is not None and self._starting == threading.get_ident()
        if self._in_flight:
            self._finish(self.health.turn - (_MOST_IN_FLIGHT - 1 if starts else 0))
        if not self._busy.acquire(False):
            self._refuse_second_thread()
        try:
            self.health.begin(name := _CHECKS[kind] if sent is None else kind)
            if starts:
                self._starting = None  # an observer's own collectives must block
                wait = transport.start_collective(kind, out, *args)
                self._in_flight.append(_InFlight(self.health.turn, transport, wait, (out, *args)))
            elif sent is None and profiling():  # the others are ops, which the profiler lists
                with torch.profiler.record_function(f"shardplug::{name}"):
                    getattr(transport, kind)(out, *args)
            else:
                getattr(transport, kind)(out, *args)
        except BaseException as error:
            self._fail(error, transport)
        finally:
            self._busy.release()
        if observers:  # even an empty loop shows in a small all-reduce
            for observer in observers:
                observer.collective(self, None if sent is None else kind, sent or 0)

    def _refuse_second_thread(self) -> NoReturn:
        self.give_up(f"two threads of rank {self.rank} used the group at once")

    def _fail(self, error: BaseException, transport: Transport) -> NoReturn:
        """Break the group after an error in a collective, and raise."""
        if isinstance(error, CollectiveError):
            self.health.mark_broken(str(error))
            raise error
        reason = f"a collective on rank {self.rank} ended in {error!r}"
        if transport is self._native and isinstance(error, RuntimeError):
            # The backend reports a dead peer only by its network address.
            silent = format_ranks(self.health.silent_peers(), " or ")
            reason = f"{silent} may have died: {reason}" if silent else reason
        reason = self.health.mark_broken(reason)
        if isinstance(error, RuntimeError):
            raise CollectiveError(reason) from error
        raise error


def _packed(tensor: Tensor, numel: int) -> Tensor:
    """The tensor's values in contiguous memory, as a transport needs them."""
    if tensor.numel() != numel:
        raise ValueError(
            f"the sizes describe {numel} elements, but the tensor has {tensor.numel()}"
        )
    if _torch.is_lazy_zeros(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_conj().resolve_neg().contiguous()
