"""The choice among optional cuts, against brute force."""

import itertools
import random

import pytest
import torch

from shardplug_planner import knapsack
from shardplug_planner.knapsack import Offer, cheapest


def random_groups(rng, count, most):
    """Lone cuts, and blocks with their members. Many repeat, or send in step with their size."""

    def offer():
        saves = rng.randint(0, most)
        return rng.choice([rng.randint(0, most), saves, saves + most // 10]), saves

    def rivals():
        return rng.choice([[[offer()]], [[offer()], [offer(), offer()]]])

    kinds, names = [rivals() for _ in range(rng.randint(1, count))], itertools.count()
    return [
        [[Offer(*pair, (next(names),)) for pair in offers] for offers in rng.choice(kinds)]
        for _ in range(count)
    ]


def sets_of(rivals):
    return [
        (sum(x.sends for x in taken), sum(x.saves for x in taken))
        for offers in rivals
        for count in range(len(offers) + 1)
        for taken in itertools.combinations(offers, count)
    ]


def assert_allowed(found, groups):
    names = set(found.cuts)
    taken = [[[x for x in offers if x.cuts[0] in names] for offers in each] for each in groups]
    assert all(sum(map(bool, rivals)) <= 1 for rivals in taken)
    offers = [x for rivals in taken for each in rivals for x in each]
    assert found[:2] == (sum(x.sends for x in offers), sum(x.saves for x in offers))


@pytest.mark.parametrize("cut_short", [False, True])
def test_no_choice_sends_less(monkeypatch, cut_short):
    if cut_short:
        monkeypatch.setattr(knapsack, "_MOST_TRIED", 10)
    rng = random.Random(0)
    for _ in range(400):
        groups = random_groups(rng, rng.randint(1, 6), rng.choice([5, 100, 10**10]))
        choices = itertools.product(*(set(sets_of(rivals)) for rivals in groups))
        totals = [tuple(map(sum, zip(*choice, strict=True))) for choice in choices]
        most = max(saves for _, saves in totals)
        needed = rng.randint(0, most + most // 10)
        found = cheapest(groups, needed)
        assert_allowed(found, groups)
        assert found.saves >= min(needed, most)
        least = min(sends for sends, saves in totals if saves >= min(needed, most))
        one_group = max(sends for rivals in groups for sends, _ in sets_of(rivals))
        assert least <= found.sends <= least + cut_short * one_group


@pytest.mark.parametrize("needed", [70, 2500])
def test_thousands_of_cuts(needed):
    groups = random_groups(random.Random(needed), 3000, 100)
    groups = [[[x._replace(sends=x.saves + 9) for x in each] for each in g] for g in groups]
    least = torch.full((needed + 1,), 10**9).index_fill(0, torch.tensor(0), 0)  # by bytes saved
    for rivals in groups:
        rest = torch.arange(needed + 1)
        each = [least[(rest - saves).clamp(min=0)] + sends for sends, saves in sets_of(rivals)]
        least = torch.stack(each).amin(0)
    found = cheapest(groups, needed)
    assert_allowed(found, groups)
    assert found.saves >= needed and found.sends == least[-1]


def test_nothing_to_choose_from():
    assert cheapest([], 5) == Offer(0, 0)
