"""Chooses the arguments of `parallelize` that fit and send least.

Every figure that is reported comes from a trial. The formulas here are only lower bounds, which say
in what order to try the arguments, and which of them need no trial.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from shardplug import format_bytes
from shardplug.errors import PlanError
from shardplug_transformers._files import reason
from shardplug_transformers._memory.layers import shortened
from shardplug_transformers._memory.trial import NEW_TOKENS, Arguments, Usage, Workload, run_trial

_SAME_SHARE = 0.01  # ranks whose shares differ by less than this fraction share a trial
_SAME_TRAFFIC = 0.01  # arguments whose traffic differs by less than this fraction are tied
_CLOSEST_TRIALS = 8  # the most further arguments that are tried, to come closer when none fits
_SEQUENCE_OVERHEAD = 0.15  # the most of a limit that leaving out `sequence_parallel` may save
# Of the sums that two tensor ranks take, the least share that other arguments are taken to need.
# Experts that are dealt out may leave only attention's.
_SUMS, _SUMS_WITH_EXPERTS = 0.9, 0.2
_MOST_SUGGESTED = 1024  # ranks
_MOST_RANKS, _MOST_TOKENS = 2**14, 2**30
_AXES = Arguments._fields[:3]


class DoesNotFitError(PlanError):
    """No arguments fit. `figures` has the closest, for `--json`."""

    figures: dict[str, Any]


def predict(
    model: Any, work: Workload, ranks: int, given: dict[str, Any], limit: int | list[int] | None
) -> tuple[Arguments, list[Usage]]:
    """The arguments, and each rank's usage with them.

    Those that are not `given` are chosen if there is a `limit`, and are otherwise the defaults.
    """
    if "input_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError(
            f"--batch and --length count tokens, but a {type(model).__name__} takes "
            f"{model.main_input_name}. Leave them out to see how its weights are split"
        )
    if ranks > _MOST_RANKS or work.batch * work.length > _MOST_TOKENS:
        raise ValueError(
            f"cannot predict for {work.batch} x {work.length} tokens on {ranks} ranks. The most is "
            f"{_MOST_TOKENS:,} tokens in a batch, and {_MOST_RANKS:,} ranks"
        )
    trials = Trials(model)
    if limit is None:
        arguments = _with_defaults(given, ranks)
        return arguments, trials.all_ranks(work, arguments)
    limits = limit if isinstance(limit, list) else [limit] * ranks
    search = Search(trials, work, limits, given)
    best = search.best() or search.closest()
    if not search.fits(best):
        raise _shortfall(search, best)
    return best, trials.all_ranks(work, best)


def _with_defaults(given: dict[str, Any], ranks: int) -> Arguments:
    arguments = Arguments(**given)
    if "tensor" not in given:
        arguments = arguments._replace(tensor=max(ranks // arguments.ranks, 1))
    if arguments.ranks != ranks:
        raise _wrong_sizes(given, ranks)
    return arguments


def _wrong_sizes(given: dict[str, Any], ranks: int) -> ValueError:
    sizes = " ".join(f"--{key} {given[key]}" for key in _AXES if key in given)
    return ValueError(
        f"{sizes} does not suit -n {ranks}. The product of --data, --context and --tensor must be "
        "the number of ranks, and --tensor is by default what the other two leave"
    )


class Trials:
    """Runs the trials of one model, each only once."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._shortens = True
        self._models: dict[int, tuple[Any, dict[str, float]]] = {}  # by the tensor axis's size
        self._results: dict[Any, tuple[Usage, list[float]]] = {}

    def one_rank(self, work: Workload, arguments: Arguments, rank: int = 0) -> Usage:
        """A rank's usage. The first has the largest part of the batch."""
        if (key := (work, arguments, rank)) not in self._results:
            try:
                self._results[key] = self._run(*key)
            except Exception as error:  # a model raises what it likes
                raise ValueError(
                    f"cannot run {type(self.model).__name__} on {work.batch} x {work.length} "
                    f"tokens after {arguments}: {reason(error)}"
                    + _about_positions(self.model, work.length)
                ) from error
        return self._results[key][0]

    def _run(self, work: Workload, arguments: Arguments, rank: int) -> tuple[Usage, list[float]]:
        if self._shortens:
            if arguments.tensor not in self._models:
                self._models[arguments.tensor] = shortened(self.model, arguments.tensor)
            try:
                return run_trial(*self._models[arguments.tensor], work, arguments, rank)
            except (LookupError, AttributeError):  # it may look for the layers that are gone
                if self._results:
                    raise
                self._shortens = False
        return run_trial(self.model, {}, work, arguments, rank)

    def all_ranks(self, work: Workload, arguments: Arguments) -> list[Usage]:
        """Each rank's usage. Those with like shares of the weights and the batch share a trial."""
        self.one_rank(work, arguments)
        weights = self._results[work, arguments, 0][1]
        places = itertools.product(*map(range, arguments[:3]))
        shares = [
            (held, _part(work.batch, arguments.data, i), _part(work.length, arguments.context, j))
            for held, (i, j, _) in zip(weights, places, strict=True)
        ]
        tried, usages = list[int](), []
        for rank, own in enumerate(shares):
            twin = next((other for other in tried if _are_alike(own, shares[other])), rank)
            if twin == rank:
                tried.append(rank)
            usages.append(self.one_rank(work, arguments, twin))
        return usages


def _about_positions(model: Any, length: int) -> str:
    """The likely cause of a failure. Only some kinds of model fail beyond their positions."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(most, int) and 0 < most < length:
        return f". The model has {most} positions, so try --length {most}"
    return ""


def _part(size: int, ranks: int, rank: int) -> int:
    return size // ranks + (rank < size % ranks)


def _are_alike(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return all(math.isclose(x, y, rel_tol=_SAME_SHARE) for x, y in zip(one, other, strict=True))


class Search:
    """The arguments for one workload on ranks with these limits, which agree with those `given`."""

    def __init__(
        self, trials: Trials, work: Workload, limits: list[int], given: dict[str, Any]
    ) -> None:
        self.trials, self.work, self.limits, self.given = trials, work, limits, given
        self.dense = trials.one_rank(work, Arguments())
        self.excess: dict[Arguments, int] = {}
        """For each that was tried, the most bytes by which a rank is over its limit."""
        self.errors: list[ValueError] = []

    def candidates(self) -> Iterator[Arguments]:
        """The arguments to consider. They have `sequence_parallel`, as it mostly saves memory."""
        count, work, given = len(self.limits), self.work, self.given
        has_experts = any("experts" in path for path, _ in self.trials.model.named_modules())
        divisors = [size for size in range(1, count + 1) if count % size == 0]
        sizes = ([given[key]] if key in given else divisors for key in _AXES)
        meshes = [mesh for mesh in itertools.product(*sizes) if math.prod(mesh) == count]
        if not meshes:
            raise _wrong_sizes(given, count)
        # A rank with no part of the batch would send little only because it does no work.
        working = [mesh for mesh in meshes if mesh[0] <= work.batch and mesh[1] <= work.length]
        for data, context, tensor in working or meshes:
            deals_experts = has_experts and data * tensor > 1
            useful = {
                "fully_shard": [False, True] if data > 1 else [False],
                "sequence_parallel": [tensor > 1],
                "expert_parallel": [False, True] if deals_experts else [False],
            }
            options = ([given[key]] if key in given else each for key, each in useful.items())
            yield from (Arguments(data, context, tensor, *x) for x in itertools.product(*options))

    def best(self) -> Arguments | None:
        """Of the arguments that fit, those whose first rank sends least. Ties go to the simpler."""
        best, least = None, math.inf
        for candidate in sorted(self.candidates(), key=lambda x: (self.least_sent(x), x.context)):
            if self.least_sent(candidate) >= least:
                break
            if self.least_peak(candidate) > self.mean_limit:
                continue
            is_over = self.fits(candidate) is False
            if is_over and self.excess[candidate] > _SEQUENCE_OVERHEAD * self.mean_limit:
                continue
            for each in filter(self.fits, (self._without_sequence(candidate), candidate)):
                if (sent := self.trials.one_rank(self.work, each).sent) < least:
                    best, least = each, sent * (1 - _SAME_TRAFFIC)
        return best

    def _without_sequence(self, candidate: Arguments) -> Arguments:
        """The same arguments without `sequence_parallel`, unless the user asked for that."""
        return candidate._replace(sequence_parallel=self.given.get("sequence_parallel", False))

    @property
    def mean_limit(self) -> float:
        """The mean of the limits, which the mean of the peaks cannot exceed."""
        return sum(self.limits) / len(self.limits)

    def fits(self, arguments: Arguments) -> bool | None:
        """Whether every rank is within its limit, or None if the model cannot run so."""
        try:
            excess = self.trials.one_rank(self.work, arguments).peak - self.limits[0]
            if excess <= 0:
                excess = max(self.excesses(arguments))
        except ValueError as error:
            self.errors.append(error)
            return None
        self.excess[arguments] = excess
        return excess <= 0

    def excesses(self, arguments: Arguments) -> list[int]:
        """Each rank's peak, less its limit."""
        usages = self.trials.all_ranks(self.work, arguments)
        return [each.peak - limit for each, limit in zip(usages, self.limits, strict=True)]

    def closest(self) -> Arguments:
        """The arguments that are least over the limits, of those tried and the likeliest others."""
        for candidate in self.smallest_first()[:_CLOSEST_TRIALS]:
            least = min(self.excess.values(), default=math.inf)
            if (
                self.least_peak(candidate) - self.mean_limit < least
                and self.fits(candidate) is None
            ):
                self.fits(self._without_sequence(candidate))
        if not self.excess:
            raise self.errors[0]
        return min(self.excess, key=self.excess.__getitem__)

    def smallest_first(self) -> list[Arguments]:
        """The candidates, by their likely peak. Tensor ranks repeat some activations."""
        return sorted(self.candidates(), key=lambda x: (round(self.least_peak(x)), x.tensor))

    def least_peak(self, arguments: Arguments) -> float:
        """A lower bound for the mean peak: what can be split is, evenly and with no copies."""
        dense, ranks = self.dense, arguments.ranks
        stores = arguments.fully_shard or (arguments.expert_parallel and arguments.tensor == 1)
        owners = arguments.tensor * (arguments.data if stores else 1)
        lasting = dense.weights + dense.optimizer
        passing: float = dense.peak - dense.allocator - lasting
        if self.work.train and arguments.context > 1:
            passing = min(passing, self._kept_with_context)
        return lasting / owners + max(dense.gradients / owners, passing / ranks)

    @functools.cached_property
    def _kept_with_context(self) -> float:
        """All ranks' activations with `context`. It recomputes attention, so may keep less."""
        try:
            return 2 * self.trials.one_rank(self.work, Arguments(context=2)).activations
        except ValueError:
            return math.inf

    @functools.cached_property
    def _sent_with_tensor(self) -> int:
        """The traffic of each of two tensor ranks, which is the bytes of all that they sum."""
        try:
            return self.trials.one_rank(self.work, Arguments(tensor=2)).sent
        except ValueError:
            return 0

    def least_sent(self, arguments: Arguments) -> float:
        """A lower bound for a rank's traffic: weights, gradients and the sums of activations."""
        data, context, tensor, fully_shard, _, expert_parallel = arguments
        work, model = self.work, self.trials.model
        if expert_parallel and tensor == 1:  # the experts stay, and may be nearly all the weights
            return 0
        sums = self._sent_with_tensor / (data * context) if tensor > 1 else 0
        sums *= _SUMS_WITH_EXPERTS if expert_parallel else _SUMS
        gradients = self.dense.gradients / tensor
        over_data = 2 * gradients
        if fully_shard:
            calls = 1 + NEW_TOKENS * (model.can_generate() and not work.train)
            tables = model.get_input_embeddings().weight.nbytes  # backward does not gather them
            repeated = 0 if model.config.is_encoder_decoder else self.dense.weights / tensor
            over_data = gradients + repeated * calls + max(gradients - tables / tensor, 0)
        over_context = 2 * gradients / (data if fully_shard else 1)
        by_axis = (over_data, data), (over_context, context), (2 * sums, tensor)
        return sum(nbytes * (1 - 1 / size) for nbytes, size in by_axis)


def _shortfall(search: Search, closest: Arguments) -> DoesNotFitError:
    work, limits = search.work, search.limits
    excesses = search.excesses(closest)
    rank = excesses.index(excess := max(excesses))
    peaks = [over + limit for over, limit in zip(excesses, limits, strict=True)]
    remedies = [f"A limit of {peaks[rank]} bytes would fit"]
    if len(set(limits)) > 1:
        sizes = (str(max(each)) for each in zip(peaks, limits, strict=True))
        remedies = [f"--memory-per-rank {','.join(sizes)} would fit"]
    remedies += [f"So would {x}" for x in (_less_work(search, closest), _more_ranks(search)) if x]
    error = DoesNotFitError(
        f"{type(search.trials.model).__name__} does not fit with {work.batch} x {work.length} "
        f"tokens on {len(limits)} rank{'s' * (len(limits) > 1)}. The closest is {closest}, with "
        f"which rank {rank} needs {format_bytes(peaks[rank])} and has "
        f"{format_bytes(limits[rank])}, so it is {format_bytes(excess)} short. "
        + ". ".join(remedies)
    )
    error.figures = {
        "parallelize": closest._asdict(),
        "call": str(closest),
        "peak_bytes_per_rank": peaks,
        "shortfall_bytes": excess,
    }
    return error


def _less_work(search: Search, closest: Arguments) -> str | None:
    """A smaller batch that fits with the same arguments, or failing that a shorter length too."""
    work = search.work
    usage = search.trials.one_rank(work, closest)
    if usage.weights + usage.optimizer + usage.gradients > search.limits[0]:
        return None
    while work.length > 1:
        if (rows := math.ceil(work.batch / closest.data)) > 1:
            work = work._replace(batch=rows // 2 * closest.data)
        else:
            work = work._replace(length=work.length // 2)
        shrunk = work.batch * work.length / (search.work.batch * search.work.length)
        if usage.weights + usage.optimizer + usage.kv_cache * shrunk > search.limits[0]:
            continue
        if Search(search.trials, work, search.limits, {}).fits(closest):
            return f"--batch {work.batch} --length {work.length}, with that call"
    return None


def _more_ranks(search: Search) -> str | None:
    """Twice, four times or more as many ranks, each with the smallest of the limits."""
    count, limit, tries = len(search.limits), min(search.limits), 0
    given = {key: x for key, x in search.given.items() if key not in _AXES}
    while (count := 2 * count) <= _MOST_SUGGESTED and tries < _CLOSEST_TRIALS:
        larger = Search(search.trials, search.work, [limit] * count, given)
        for arguments in (x for x in larger.smallest_first()[:2] if larger.least_peak(x) <= limit):
            tries += 1
            if larger.fits(arguments):
                return f"{count} ranks of {format_bytes(limit)}, with {arguments}"
    return None
