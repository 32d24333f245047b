"""The observer behind `verify`. It decides which calls to compare, and when."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from shardplug import (
    Call,
    Group,
    Observer,
    PartialTensor,
    ShardedTensor,
    find_job,
    groups_in_use,
    layout_of,
    op_name,
)
from shardplug.errors import MismatchError, VerificationError
from shardplug.rules import tensors_in
from shardplug_debug._places import here, in_compiled_module
from shardplug_debug._verify.agreement import BACKWARD
from shardplug_debug._verify.comparison import Comparison, NotCompared
from shardplug_debug._verify.dense import has_saved_tensor_hooks, unnoticed, without_dispatch_modes
from shardplug_debug._verify.gradients import backward_id, in_tapped_node
from shardplug_debug._verify.origins import Origin, Origins, explain, is_collective
from shardplug_debug._verify.report import Report
from shardplug_debug._verify.team import Team, leads

_STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@contextmanager
def verify(*, limit: float = 2**30) -> Iterator[Report]:
    """Compare each sharded call in the block, forward and backward, with the dense op.

    Every rank enters the block. The first difference raises on all ranks of the call's group:
    `VerificationError` for a wrong result, and `MismatchError` for plain values that differ by
    rank. A call whose tensors take over `limit` bytes is not compared. At the end, the report that
    this yields is printed to stderr.
    """
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit > 0:
        raise ValueError(f"verify's limit must be a positive number of bytes, not {limit!r}")
    verifier = _Verifier(limit)
    report = verifier.report
    try:
        with verifier:
            yield report
    except SystemExit as error:
        if error.code or not report.error:
            raise
    finally:
        if verifier.prints_report():
            print(report, file=sys.stderr)
    if report.error:
        report.error.add_note("The program caught this error, so verify raises it again.")
        raise report.error


class _Thread(threading.local):
    inner: list[Call] | None = None
    """While a sharded call runs, those that it has made in turn."""


class _Verifier(Observer):
    def __init__(self, limit: float) -> None:
        self.report, self._limit = Report(), limit
        self._origins, self._thread = Origins(limit), _Thread()
        self._home = os.getpid(), threading.get_ident()
        self._is_on = False
        self._groups: set[Group] = set()  # of the calls so far
        self._losses: list[Origin] = []  # of the running backward pass
        #: For each running backward pass, the call whose nodes it is in or has just left.
        self._current: dict[int, tuple[Comparison, bool]] = {}

    def __enter__(self) -> Self:
        self._is_on = True
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._is_on = False  # graphs may outlive the block, with their hooks
        self._current.clear()
        super().__exit__(*error)

    def prints_report(self) -> bool:
        """Whether this process prints the report: rank 0 does, and the first of any other mesh."""
        rank = dist.get_rank() if dist.is_initialized() else find_job().rank
        return os.getpid() == self._home[0] and (rank == 0 or leads(self._groups))

    def any_call(self, func: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if func in _STARTS_BACKWARD:
            return self._run_backward(list(tensors_in((args, kwargs))), proceed)
        result = proceed()
        if not torch._C._are_functorch_transforms_active():
            with self.unheard(), without_dispatch_modes():
                self._origins.note(func, args, kwargs, result)
        return result

    def _run_backward(self, tensors: list[Tensor], proceed: Callable[[], Any]) -> Any:
        """Run a backward pass. If its plain gradients differ by rank, its losses show why."""
        with self.unheard(), without_dispatch_modes():
            self._losses = self._origins.of(tensors)
        try:
            return proceed()
        except MismatchError as error:
            # A spot check may come first. The ranks that all have its error can still explain it.
            groups = [g for g in groups_in_use().values() if tuple(g.ranks) == error.ranks]
            if not groups:
                raise
            with self.unheard():
                why = explain(Team(groups[:1]), self._losses)
            explained = MismatchError(f"{error}\n{why}".strip())
            self.report.error = self.report.error or explained
            raise explained from None

    def call(self, call: Call, proceed: Callable[[], Any]) -> Any:
        if self._thread.inner is not None:  # what an implementation calls may differ by rank
            self._thread.inner.append(call)
            return proceed()
        layouts = map(layout_of, tensors_in((call.args, call.kwargs))) if call.is_op else ()
        if (layout := next(filter(None, layouts), None)) is None or _is_internal(call):
            return proceed()
        inner = self._thread.inner = []
        try:
            return self._compared(call, proceed, inner, layout.groups)
        finally:
            self._thread.inner = None

    def _compared(
        self, call: Call, proceed: Callable[[], Any], inner: list[Call], axes: Sequence[Group]
    ) -> Any:
        """Make a call, and compare it. `axes` are those of its first sharded operand."""
        with self.unheard():
            team = Team.of(list(tensors_in((call.args, call.kwargs))))
            comparison = Comparison(call, here(), team or Team(axes), self._limit)
        self._groups.update(comparison.team.axes)
        if in_compiled_module():
            self.report.compiled.add(str(comparison.place))
        ready = False
        with self._checking(comparison):
            self._require_comparable(call)
            if team is None:
                raise NotCompared("its operands belong to process groups that make no mesh")
            comparison.before(call, self._origins)
            ready = True
        result = proceed()
        if ready:
            with self._checking(comparison):
                comparison.forward(call, result, inner, lambda: self._node_starts(comparison))
                self.report.forward += 1
        return result

    def _require_comparable(self, call: Call) -> None:
        tensors = list(tensors_in((call.args, call.kwargs)))
        values = (*call.args, *call.kwargs.values())
        known = (ShardedTensor, PartialTensor)
        if threading.get_ident() != self._home[1] and backward_id() < 0:
            raise NotCompared("it ran in another thread")
        if any(x.is_meta for x in tensors if isinstance(x, ShardedTensor)):
            raise NotCompared("meta tensors have no values")
        if is_collective(call.func) or any(callable(x) and not isinstance(x, type) for x in values):
            raise NotCompared("it communicates or calls back, so it cannot run twice")
        for x in tensors:
            ordinary = isinstance(x, known) or type(x) in (Tensor, torch.nn.Parameter)
            if not ordinary or x.is_nested or x.is_quantized:
                raise NotCompared("an operand is nested, quantized or of another subclass")

    @contextmanager
    def _checking(self, comparison: Comparison, stage: str = "") -> Iterator[None]:
        """A block for the verifier's own work on a call, which notes how that ends."""
        try:
            with self.unheard(), unnoticed():
                yield
        except NotCompared as reason:
            self.report.skip(stage + comparison.op, comparison.place, str(reason))
            comparison.release()
        except (VerificationError, MismatchError) as error:
            self.report.error = self.report.error or error
            comparison.release()
            raise

    def _node_starts(self, comparison: Comparison) -> bool:
        """The engine is about to run one of a call's nodes. Returns whether to listen to it.

        The engine runs the newest node first, so the call before it has now finished. The ranks'
        graphs may differ within a call, but they all pass from one call to the next in step.
        """
        task = backward_id()
        if not self._is_on or comparison.tap is None:
            return False
        if task not in self._current:
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._finish(task))
        elif self._current[task][0] is comparison:
            return True
        self._finish(task)
        self._current[task] = comparison, torch.is_grad_enabled()
        comparison.tap.begin()
        return True

    def _finish(self, task: int) -> None:
        if task not in self._current:
            return
        comparison, creates_graph = self._current.pop(task)
        with self._checking(comparison, BACKWARD):
            comparison.backward(self._losses)
            self.report.backward += 1
            autograd: Any = torch._C._autograd
            if comparison.tap and creates_graph:
                # The next pass may enter the call's nodes through what they saved.
                comparison.tap.obstacle = "it follows one with create_graph=True"
            elif not autograd._get_current_graph_task_keep_graph():
                comparison.release()


def _is_internal(call: Call) -> bool:
    """Whether a call in a backward pass is not the program's own, and so may differ by rank."""
    if backward_id() < 0:
        return False
    # A checkpoint's recomputation repeats calls that were compared, and stops inside one of them.
    return (
        has_saved_tensor_hooks()
        or in_tapped_node()
        or op_name(call.func).startswith("torch.ops.aten")
    )
