"""Chooses the optional cuts that save enough memory and send the least: a covering knapsack.

The search starts from the greedy choice, and tries to change one group of cuts after another. It
keeps only the choices that no other beats, and that a lower bound does not rule out. This is
Pisinger's expanding core. It depends on nothing but its arguments, so all ranks choose alike.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# The problem is NP-hard, so the search stops after this many candidates, in about a second. Like
# the greedy choice, its result then exceeds the least by no more than what one group's cuts send.
_MOST_TRIED = 500_000


class Offer(NamedTuple):
    """What a cut, or a set of cuts, sends and saves."""

    sends: int
    saves: int
    cuts: tuple[Any, ...] = ()


#: Rival ways to cut the same weights. Any number of offers may be taken, but all from one list.
Rivals = Sequence[Sequence[Offer]]


def cheapest(groups: Iterable[Rivals], needed: int) -> Offer:
    """The choice that sends least of those that save `needed`, or else the one that saves most."""
    menus = [_menu(rivals) for rivals in groups]
    needed = min(needed, sum(menu[-1].saves for menu in menus))
    chosen, price, order = _greedy(menus, needed)

    def bound(choice: Offer) -> float:
        """The least that it could send in the end, as no later change is cheaper than `price`."""
        return choice.sends + price * (needed - choice.saves)

    # In these choices, `cuts` is a linked list of the changes to the greedy one.
    best = _total(chosen)._replace(cuts=())
    choices, unvisited, tried = [best], best.sends, 0
    for at in order:
        if (tried := tried + len(choices) * len(menus[at])) > _MOST_TRIED:
            break
        old = chosen[at]
        unvisited -= old.sends
        choices = _unbeaten(
            Offer(sends + new.sends - old.sends, saves + new.saves - old.saves, (at, new, changes))
            for sends, saves, changes in choices
            for new in menus[at]
        )
        enough = next((choice for choice in choices if choice.saves >= needed), best)
        best = enough if enough.sends < best.sends else best
        goal = best.sends - 0.5  # a better choice is better by at least 1
        choices = [x for x in choices if bound(x) < goal and x.sends - unvisited < goal]
    changes = best.cuts
    while changes:
        at, chosen[at], changes = changes
    return _total(chosen)


def _greedy(menus: list[list[Offer]], needed: int) -> tuple[list[Offer], float, list[int]]:
    """Take the steps that send least for each byte that they save, until they save enough.

    Returns each menu's offer, the price of the last step, and the menus in order of how near they
    came to another outcome.
    """
    steps = sorted(
        ((price, at, offer) for at, menu in enumerate(menus) for price, offer in _steps(menu)),
        key=lambda step: step[:2],
    )
    chosen, price, taken = [menu[0] for menu in menus], 0.0, 0
    needed -= sum(offer.saves for offer in chosen)
    while needed > 0:
        price, at, offer = steps[taken]
        needed -= offer.saves - chosen[at].saves
        chosen[at], taken = offer, taken + 1
    nearest = sorted(range(len(steps)), key=lambda index: abs(index + 0.5 - taken))
    return chosen, price, list(dict.fromkeys(steps[index][1] for index in nearest))


def _steps(menu: list[Offer]) -> Iterator[tuple[float, Offer]]:
    """The offers on the menu's convex hull, each with the price of going on to it from the last."""

    def price(old: Offer, new: Offer) -> float:
        return (new.sends - old.sends) / (new.saves - old.saves)

    hull: list[Offer] = []
    for offer in menu:
        while len(hull) > 1 and price(hull[-2], hull[-1]) >= price(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return ((price(old, new), new) for old, new in itertools.pairwise(hull))


def _menu(rivals: Rivals) -> list[Offer]:
    """Each set of a group's offers that is worth taking, as one offer."""
    menu = [Offer(0, 0)]
    for offers in rivals:
        sets = [Offer(0, 0)]
        for offer in offers:
            sets = _unbeaten([*sets, *(_total([each, offer]) for each in sets)])
        menu += sets
    return _unbeaten(menu)


def _unbeaten(offers: Iterable[Offer]) -> list[Offer]:
    """The offers that save more than any which sends as little, the cheapest first."""
    kept: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: (offer.sends, -offer.saves)):
        if not kept or offer.saves > kept[-1].saves:
            kept.append(offer)
    return kept


def _total(offers: Sequence[Offer]) -> Offer:
    cuts = tuple(cut for offer in offers for cut in offer.cuts)
    return Offer(sum(x.sends for x in offers), sum(x.saves for x in offers), cuts)
