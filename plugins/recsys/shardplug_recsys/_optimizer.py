"""The optimizer that backward runs, on just the rows that were looked up."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardplug import Layout, from_layout, layout_of
from shardplug_recsys import _kernels
from shardplug_recsys._bags import Bags, joined
from shardplug_recsys._reading import Reading, together
from shardplug_recsys._router import Router

RULES = ("sgd", "adagrad", "rowwise_adagrad")

# With fewer ids in a step, starting threads costs more than it saves.
_IDS_FOR_THREADS = 20_000


class SparseGradient(NamedTuple):
    """A gradient for only some rows: each bag's rows get `scale` times its row of `grads`.

    `grads` may be wider than this rank's part of the table, which then starts at column `first`.
    """

    bags: Bags
    grads: Tensor
    first: int
    scale: float


def add_gradients(table: Tensor, gradients: list[SparseGradient], factor: float) -> Reading[None]:
    """Add `factor` times the sum of the gradients to `table`."""
    if len(gradients) > 1 and not _kernels.compiled_for(table):
        gradients = [_merged(gradients)]
    for bags, grads, _, scale in gradients:
        yield from _kernels.add(table, bags, grads, factor * scale)


def _merged(gradients: list[SparseGradient]) -> SparseGradient:
    bags, grads = joined([x.bags for x in gradients]), torch.cat([x.grads for x in gradients])
    return gradients[0]._replace(bags=bags, grads=grads)


class _Pending(dict[str, tuple[Tensor, list[SparseGradient]]]):
    """What one backward pass has found so far: by table, this rank's part and its gradients."""


# By optimizer and backward pass. Only the autograd engine keeps these alive, so a pass that fails
# leaves nothing behind.
_passes: WeakValueDictionary[tuple[int, int], _Pending] = WeakValueDictionary()


class FusedOptimizer(torch.optim.Optimizer):
    """A sharded collection's `optimizer`. It steps at the end of each backward pass, by itself.

    Change `param_groups[0]["lr"]`, or give it to a scheduler. Calling `step` does no harm.
    """

    _due: _Pending | None = None

    def __init__(
        self, router: Router, weights: Mapping[str, Tensor], rule: str, lr: float, eps: float
    ) -> None:
        super().__init__(list(weights.items()), {"rule": rule, "lr": lr, "eps": eps})
        self._router = router
        if rule != "sgd":
            for weight in weights.values():
                self.state[weight]["sum"] = _zero_sums(weight, by_row=rule == "rowwise_adagrad")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_router": self._router}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise TypeError("a FusedOptimizer serves only its collection's tables")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply what backward has just found. At any other time there is nothing to apply."""
        loss = closure() if closure else None
        due, self._due = self._due or _Pending(), None
        states = self._states()
        jobs = [(part, states[name], gradients) for name, (part, gradients) in due.items()]
        jobs.reverse()  # the rows that were read last may still be in the cache
        threads = min(torch.get_num_threads(), len(jobs))
        ids = sum(len(x.bags.ids) for *_, gradients in jobs for x in gradients)
        if threads > 1 and ids >= _IDS_FOR_THREADS and _kernels.compiled_for(jobs[0][0]):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda job: together([self._update(*job)]), jobs))
        else:
            together(self._update(*job) for job in jobs)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The settings, and each table's state under its name. The tensors are not copies."""
        state = {name: dict(state) for name, state in self._states().items() if state}
        return {"state": state, "param_groups": [_settings(self.param_groups[0])]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the settings and state, which may be cut in any way. All ranks call it together."""
        own = {name: state["sum"] for name, state in self._states().items() if state}
        rule = self.param_groups[0]["rule"]
        with self._router.group.agreeing("FusedOptimizer.load_state_dict"):
            settings = _settings(state_dict["param_groups"][0])
            if (found := settings.get("rule")) != rule:
                raise ValueError(f"this optimizer is {rule!r}, not the saved {found!r}")
            sums = {name: state["sum"] for name, state in state_dict["state"].items()}
            saved, needed = ({name: list(x.shape) for name, x in d.items()} for d in (sums, own))
            if saved != needed:
                raise ValueError(f"the saved state has the shapes {saved}, but needs {needed}")
        with torch.no_grad():
            for name, x in own.items():
                x.copy_(sums[name])
        self.param_groups[0].update(settings)

    def _states(self) -> dict[str, dict[str, Tensor]]:
        group = self.param_groups[0]
        pairs = zip(group["param_names"], group["params"], strict=True)
        return {name: self.state.get(weight, {}) for name, weight in pairs}

    def _step_after_backward(
        self, parts: Mapping[str, Tensor], found: Mapping[str, list[SparseGradient]]
    ) -> None:
        """Adagrad needs the sum over all calls in the graph, so wait until the pass ends."""
        # torch has no public hook for the end of a pass. DistributedDataParallel uses this one.
        key = id(self), torch._C._current_graph_task_id()
        if (pending := _passes.get(key)) is None:
            pending = _passes[key] = _Pending()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._finish(pending))
        for name, gradients in found.items():
            if gradients:
                pending.setdefault(name, (parts[name], []))[1].extend(gradients)

    def _finish(self, pending: _Pending) -> None:
        self._due = pending
        self.step()

    def _update(
        self, part: Tensor, state: dict[str, Tensor], gradients: list[SparseGradient]
    ) -> Reading[None]:
        """One step on this rank's part of a table. SGD is the rule that has no state."""
        settings = self.param_groups[0]
        lr = float(settings["lr"])
        torch.autograd.graph.increment_version(part)  # the compiled kernels write unseen
        if not state:
            yield from add_gradients(part, gradients, -lr)
            return
        bags, grads, first, scale = _merged(gradients)
        if state["sum"].device != part.device:  # the module was moved after it was sharded
            state["sum"] = state["sum"].to(part.device)
        sums = _kernels.local(state["sum"])
        yield from _kernels.adagrad(
            part, sums, bags, grads, first=first, scale=scale, lr=lr, eps=settings["eps"]
        )


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _zero_sums(weight: Tensor, by_row: bool) -> Tensor:
    """Adagrad's state, cut as the table is. A row's one sum is on all of its holders."""
    layout, shape = layout_of(weight), weight.shape[:1] if by_row else weight.shape
    if layout and by_row:
        layout = Layout(shape, 0, layout.split) if layout.split and layout.dim == 0 else None
    dtype = _kernels.wide(weight.dtype)
    sums = torch.zeros(layout.local_shape if layout else shape, dtype=dtype, device=weight.device)
    _kernels.prefer_huge_pages(sums)
    return from_layout(sums, layout) if layout else sums
