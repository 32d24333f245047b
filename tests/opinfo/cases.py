"""Runs one OpInfo entry on the ranks, against dense torch."""

import contextlib
import dataclasses
import datetime
import fnmatch
import functools
import itertools
import os
import random
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from tests.opinfo import entries, numbers
from tests.opinfo.results import Case, Result
from tests.ops.helpers import aliasing

import shardplug
from shardplug import rules
from shardplug.errors import CollectiveError, UnsupportedOpError
from shardplug.testing import assert_equals_dense, sample_layouts, sample_specs
from shardplug_testing._check.samples import doubled
from shardplug_testing._flaws import Difference


def run_entry(name, count, seed, mesh=None, device="cpu"):
    """Every rank calls this, and gets the same answer."""
    _on_gloo()  # now, while all ranks are here to make it
    with warnings.catch_warnings(action="ignore"):
        samples = entries.choose(name, count, seed)
        if isinstance(samples, str):
            return Result(name, left_out=samples)
        if device != "cpu":
            samples = list(entries.on_device(samples, device))
        rng = random.Random(f"{name} {seed} {dist.get_world_size()}")

        def layouts(sample):
            return _mesh_layouts(sample, rng, mesh) if mesh else _layouts(sample, rng)

        cases = [_run(s, cuts) for s in samples for cuts in layouts(s)]
        if device == "cpu":  # numbers reach the kernels in the same way on any device
            cases += _with_other_numbers(name, samples, max(count // 3, 1), rng, layouts)
        return Result(name, cases)


@functools.cache
def _on_gloo():
    """A group in which a wait can time out. None, for the default group, if that has gloo."""
    return None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")


def _with_other_numbers(name, samples, count, rng, layouts_for):
    """Some samples in each form of `numbers`, cut on the first dim, the last, and in any way."""
    variants = (v for s in samples if s.variant == "op" for v in numbers.variants(name, s))
    cases = []
    for sample in itertools.islice(variants, count * len(numbers.FORMS)):
        layouts = list(layouts_for(sample))
        last = min(max(sample.tensors[0].ndim, 1), len(layouts)) - 1
        chosen = sorted({0, last, rng.randrange(len(layouts))})
        cases += [_run(sample, layouts[at]) for at in chosen]
    return cases


def _layouts(sample, rng):
    """The first input cut on each dim in turn, then on any with the other inputs cut too."""
    first, *others = tables = [
        sample_specs(x.shape) if x.layout is torch.strided else {} for x in sample.tensors
    ]
    plain = ("plain", None)

    def pick(table, prefix=""):
        return rng.choice([item for item in table.items() if item[0].startswith(prefix)] or [plain])

    prefixes = [f"dim {dim}," for dim in range(sample.tensors[0].ndim)]
    prefixes += ["grid"] * (rng.random() < 0.3) + ["on one rank"]
    spread = {name: spec for name, spec in first.items() if _is_spread(sample.tensors[0], spec)}
    for prefix in prefixes:
        if (cut := pick(spread, prefix)) is not plain or (cut := pick(first, prefix)) is not plain:
            yield [cut, *[plain] * len(others)]
    # Kernels often treat an empty batch specially.
    if "dim 0, empty" in first:
        yield [("dim 0, empty", first["dim 0, empty"]), *[plain] * len(others)]
    if any(others):
        name, _ = pick(first)
        yield [(name, table[name]) if name in table else plain for table in tables]
        yield [pick(table) for table in tables]
        yield [plain, *map(pick, others)]


def _mesh_layouts(sample, rng, mesh):
    """The first input cut by both axes, on two dims and on one. Then the other inputs cut too."""
    first, *others = tables = [
        sample_layouts(x.shape, mesh) if x.layout is torch.strided else {} for x in sample.tensors
    ]
    plain, x = ("plain", None), sample.tensors[0]

    def pick(table, *patterns):
        """A layout whose name fits the first of the patterns that any does."""
        for pattern in patterns:
            if names := fnmatch.filter(table, pattern):
                name = rng.choice(names)
                return name, table[name]
        return plain

    spread = {name: layout for name, layout in first.items() if _is_spread(x, layout)}
    pairs = [
        (dim, (dim + rng.randrange(1, x.ndim)) % x.ndim) for dim in range(x.ndim) if x.ndim > 1
    ]
    pairs += [(rng.randrange(x.ndim),) * 2] if x.ndim else []
    for pattern in [f"dim {one},* x dim {other},*" for one, other in pairs] or ["*"]:
        cut = pick(spread, pattern)
        yield [pick(first, pattern, "*") if cut is plain else cut, *[plain] * len(others)]
    # Kernels often treat an empty batch specially.
    if (cut := pick(first, "dim 0, empty x dim*")) is not plain:
        yield [cut, *[plain] * len(others)]
    if any(others):
        name, _ = pick(first, "dim* x dim*", "*")
        yield [(name, table[name]) if name in table else plain for table in tables]
        yield [pick(table, "*") for table in tables]
        yield [plain, *(pick(table, "dim* x dim*", "*") for table in others)]
        alone = itertools.cycle(rng.sample(["* x whole", "whole x *"], 2))
        yield [pick(table, next(alone)) for table in tables]


def _run(sample, cuts):
    where = f"{sample} on {dist.get_world_size()} ranks, cut as {[name for name, _ in cuts]}"
    specs = [spec for _, spec in cuts]
    first_only = sample.variant == "op" and not any(specs[1:])
    case = Case(where, telling=first_only and _is_spread(sample.tensors[0], specs[0]))
    try:
        try:
            _compare(sample, specs, case, "error")
        except UnsupportedOpError as error:
            if "SHARDPLUG_FALLBACK" not in str(error):
                raise
            case.fallback = str(error).split()[0]
            _compare(sample, specs, case, "warn")
    except Exception as error:
        error.add_note(where)
        if isinstance(error, CollectiveError):
            raise
        # If only some ranks got here, this fails, and the pool starts afresh.
        meeting = dist.all_reduce(torch.zeros(1), group=_on_gloo(), async_op=True)
        meeting.wait(datetime.timedelta(seconds=10))
        case.wrong = isinstance(error, Difference)
        frames = [] if case.wrong else traceback.format_tb(error.__traceback__)[-3:]
        case.error = f"{type(error).__name__}: {error}\n{''.join(frames)}".rstrip()
    return case


def _is_spread(x, spec):
    """Whether several ranks hold elements. On a mesh, that must be so along both axes."""
    if isinstance(spec, shardplug.Layout):
        return x.numel() > 0 and sum(len(set(cut.owners)) > 1 for _, cut in spec.cuts) > 1
    layout = shardplug.Layout.of(spec, x.shape, shardplug.group_of())
    return x.numel() > 0 and len({box.rank for box in layout.boxes}) > 1


def _compare(sample, specs, case, fallback):
    with mock.patch.dict(os.environ, SHARDPLUG_FALLBACK=fallback):
        try:
            _assert_equal(sample, specs, case)
        except AssertionError as error:
            # Shards are summed in another order, which shows where terms cancel. Rounding is
            # accepted as the cause only if the difference is small and vanishes in float64.
            wider = dataclasses.replace(sample, inputs=rules.map_tensors(doubled, sample.inputs))
            try:
                _assert_equal(sample, specs, case, rtol=1e-2, atol=1e-2)
                _assert_equal(wider, specs, case)
            except AssertionError:
                raise error from None
            case.rounded = True


def _assert_equal(sample, specs, case, **tolerances):
    def call(args, kwargs):
        with _watching(case, sample.tensors[0].numel()):
            result = sample.call(args, kwargs)
        aliases = aliasing(result, (args, kwargs))
        result = rules.map_tensors(shardplug.full_tensor, result)
        # All of the result is compared. Gradients flow from the part that has one.
        tracked = [x.requires_grad for x in rules.tensors_in(result)]
        values = rules.map_tensors(torch.Tensor.detach, result)
        # Zeros are as good as no gradient, so give one to the inputs that dense torch leaves out.
        inputs = list(rules.tensors_in((args, kwargs)))
        spare = [shardplug.full_tensor(inputs[at]).clone() for at in unused or ()]
        ends = sample.gauge(result) if any(tracked) and sample.gauge else None
        return values, tracked, ends, spare, aliases

    unused = _without_gradient(sample) if sample.gauge else None
    gradients = unused is not None
    assert_equals_dense(call, *sample.inputs, specs=[specs], gradients=gradients, **tolerances)


def _without_gradient(sample):
    """The places of the inputs that get no gradient. None if dense torch has no backward pass."""
    wanted = {at: x for at, x in enumerate(sample.tensors) if x.requires_grad}
    result = sample.call(*rules.map_tensors(torch.clone, sample.inputs))
    if not any(x.requires_grad for x in rules.tensors_in(result)):
        return [] if wanted else None
    ends = [x for x in rules.tensors_in(sample.gauge(result)) if x.requires_grad]
    try:
        seeds = list(map(torch.ones_like, ends))
        grads = torch.autograd.grad(ends, list(wanted.values()), seeds, allow_unused=True)
    except RuntimeError:
        return None
    return [at for at, grad in zip(wanted, grads, strict=True) if grad is None]


@contextlib.contextmanager
def _watching(case, numel):
    """Note what the call communicates. The sharded call comes last, so its notes stay."""
    gathered = [0]

    def all_gather(group, tensor, sizes=None, *, real=shardplug.Group.all_gather):
        whole = real(group, tensor, sizes)
        gathered.append(whole.numel())
        return whole

    with (
        mock.patch.object(shardplug.Group, "all_gather", all_gather),
        shardplug.count_collectives() as count,
    ):
        yield
    case.communicated, case.gathered = count.calls > 0, max(gathered) >= numel
