"""Checks a sharder on each sample that suits it, by each plan that can lead to it."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import shardplug
from shardplug import Budget, Group, Plugin, Sharder, ShardingPlan
from shardplug_testing._check.module_samples import HOOK, ModuleSample, samples_for
from shardplug_testing._check.module_trial import PATH, ModuleTrial, RefusalError
from shardplug_testing._check.result import CheckResult
from shardplug_testing._check.teams import teams
from shardplug_testing._flaws import Difference
from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError


@dataclass
class Verdict:
    """What became of one sample on one rank."""

    passed: int = 0
    gradients: bool = False
    refusal: str = ""
    flaw: str = ""


def check(
    plugin: Plugin, kind: type[Sharder], pools: Mapping[int, RankPool], result: CheckResult
) -> None:
    """Fill in `result`. The ranks make the samples, since not every module can be pickled."""
    address = plugin.name, plugin.sharders.index(kind)
    where, refusals, sizes = "making the samples", [], set[int]()
    try:
        titles = teams(pools)[0].run(_titles, *address)[0]
        for team in teams(pools):
            for device, (number, title) in itertools.product(team.devices, enumerate(titles)):
                where = f"on {team}, with {title}" + f", on {device}" * (device != "cpu")
                verdict, *others = team.run(_try_sample, *address, number, device)
                if any(other.passed != verdict.passed for other in others):
                    raise Difference("some ranks took a module that others declined")
                if verdict.flaw:
                    raise Difference(verdict.flaw)
                result.cases += verdict.passed
                result.device_cases += verdict.passed * (device != "cpu")
                result.gradients |= verdict.gradients
                refusals += [verdict.refusal] * bool(verdict.refusal)
                sizes |= {len(team.ranks)} if verdict.passed else set()
    except (RankError, Difference) as error:
        result.status, result.error = "failed", f"{str(error).rstrip()}\nThis was {where}"
        return
    # One rank holds the whole module, so being right there alone proves nothing.
    if sizes - {1} or sizes == set(pools):
        result.status = "passed"
    elif titles:
        declined = f"it declined all {len(titles)} samples{' on several ranks' * bool(sizes)}"
        result.notes.append(f"{declined}: give it a module that it takes with the hook {HOOK}")
    else:
        result.notes.append(f"it accepts no sample: give it one with the hook {HOOK}")
    if refusals:
        result.notes.append(f"it refused {len(refusals)} cases, the first with {refusals[0]}")


def _kind(plugin: str, index: int) -> type[Sharder]:
    return shardplug.op_table().plugins[plugin].sharders[index]


def _titles(process_group: Any, plugin: str, index: int) -> list[str]:
    return list(map(str, samples_for(plugin, _kind(plugin, index))))


def _try_sample(process_group: Any, plugin: str, index: int, number: int, device: str) -> Verdict:
    """Try one sample on these ranks. Any error but a refusal or a difference escapes."""
    group, kind, verdict = shardplug.group_of(process_group), _kind(plugin, index), Verdict()
    sample = samples_for(plugin, kind)[number].on(device)
    own_batch = samples_for(plugin, kind, group.rank)[number].on(device).call
    for route, plan in _plans(kind, sample, group).items():
        trial = ModuleTrial(sample.call, plan, group, kind.rank_local, own_batch)
        try:
            trial.compare()
        except RefusalError as refusal:
            verdict.refusal = str(refusal)
            continue
        except Difference as difference:
            if not trial.is_rounding():
                verdict.flaw = f"{difference}{route}"
                break
        verdict.passed += 1
        verdict.gradients |= trial.gradients
    return verdict


def _plans(kind: type[Sharder], sample: ModuleSample, group: Group) -> dict[str, ShardingPlan]:
    """The plan that names the sharder, and the one that it gives `auto_plan`, if that differs."""
    sharder = sample.sharder or kind(process_group=group.process_group, src_rank=0)
    plans = {"": ShardingPlan({PATH: sharder})}
    if not kind.accepts(sample.module):
        return plans
    budget = Budget(group.ranks, [0] * group.size, tight=True)
    proposal = copy.copy(sharder).propose(copy.deepcopy(sample.module), budget)
    if proposal is None or not proposal.plan:
        return plans if sample.sharder else {}

    def inside(key: str) -> str:
        return f"{PATH}.{key}" if key else PATH

    if proposal != ShardingPlan({"": kind.name}):
        plans["\nThe plan came from its `propose`."] = ShardingPlan(
            {inside(key): value for key, value in proposal.plan.items()},
            {inside(key): spec for key, spec in (proposal.output_plan or {}).items()},
            list(map(inside, proposal.return_local_tensor or ())),
        )
    return plans
