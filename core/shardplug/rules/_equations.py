"""The equations of `rules.einsum`: reading one, finding its faults, and fitting it to a call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardplug._plugins.schemas import VARIADIC, by_python_names, parameter_names
from shardplug._plugins.spellings import op_name
from shardplug.rules import _faults
from shardplug.rules._dims import Dims, Label, Ratio, broadcast

_DIM = re.compile(r"([a-zA-Z])|\(([a-zA-Z])([*/])([1-9]\d*|[a-zA-Z_]\w*|\?)\)")
_TERM = re.compile(rf"(?:{_DIM.pattern})*(?:\.\.\.)?(?:{_DIM.pattern})*")


class _Dim(NamedTuple):
    """A letter, or a multiple or fraction of one, such as "(i/32)"."""

    letter: str
    sign: str
    amount: str
    """A number, the name of one of the op's parameters, or "?" for whatever the sizes give."""


class _Term(NamedTuple):
    """The dims of one tensor, before and after any "..."."""

    text: str
    before: list[_Dim]
    after: list[_Dim]

    @classmethod
    def read(cls, text: str) -> "_Term":
        before, _, after = text.partition("...")
        parts = (_DIM.findall(part) for part in (before, after))
        return cls(text, *([_Dim(a or b, *rest) for a, b, *rest in part] for part in parts))

    def sizes(self, x: Tensor) -> Iterator[tuple[_Dim, int]]:
        yield from zip(self.before, x.shape, strict=False)
        yield from zip(self.after[::-1], x.shape[::-1], strict=False)


class Equation:
    """An equation such as "...i,oi->...o", with the other arguments of `rules.einsum`."""

    def __init__(self, op: Any, text: str, whole: str, added: str | None) -> None:
        sides = [side.split(",") for side in text.replace(" ", "").split("->")]
        if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
            raise ValueError(f"bad equation {text!r} for {op_name(op)}: write it as 'ij,jk->ik'")
        if added is not None and added not in parameter_names(op):
            raise ValueError(f"{op_name(op)} has no parameter {added!r}")
        self.op, self.text, self.whole, self.added = op, text, set(whole), added
        self.inputs, self.outputs = (list(map(_Term.read, side)) for side in sides)
        self.summed = _letters(self.inputs) - _letters(self.outputs) - self.whole
        amounts = [dim.amount for dim in _dims(self.inputs + self.outputs)]
        self.parameters = [amount for amount in amounts if amount.isidentifier()]
        """The names of the op's parameters that the ratios use."""

    def faults(self) -> Iterator[str]:
        """What registration refuses. Most is a slip that would have a wrong letter summed."""
        bad, known = f"bad equation {self.text!r}", _letters(self.inputs)
        if unknown := self.whole - known - _letters(self.outputs):
            yield f"whole has the letter {min(unknown)!r}, which is not in {self.text!r}"
        for term in self.outputs if self.summed else ():
            letters = [dim.letter for dim in _dims([term]) if dim.letter not in self.whole]
            if odd := [k for k in letters if k not in known or letters.count(k) > 1]:
                how = "is in no operand" if odd[0] not in known else "is in a result twice"
                yield (
                    f"{bad}: {odd[0]!r} {how}, and {min(self.summed)!r} would be summed over. "
                    f"If that is meant, pass whole={odd[0]!r}"
                )
        if (most := _most_tensors(self.op)) is not None and len(self.inputs) > most:
            yield f"{bad}: it has {len(self.inputs)} operands, and the op takes at most {most}"
        plain = {dim.letter for dim in _dims(self.inputs) if not dim.sign}
        if any(dim.amount == "?" for dim in _dims(self.outputs)) or any(
            dim.amount == "?" and dim.letter not in plain for dim in _dims(self.inputs)
        ):
            yield f"{bad}: '?' is found from two operands, one of which has the bare letter"
        if self.parameters:
            yield from _faults.in_names(self.op, self.parameters)
        kinds = [p.type for each in by_python_names(self.op) for p in each if p.name == self.added]
        if kinds and not any("Tensor" in kind or not kind for kind in kinds):
            yield f"added must name a tensor, and {self.added!r} is a {kinds[0]}"

    def describe(self, tensors: Sequence[Tensor | None], named: Mapping[str, Any]) -> Dims:
        """The Dims of a call, from its tensors in order and its arguments by name."""
        pairs = [(x, t) for x, t in zip(tensors, self.inputs, strict=False) if x is not None]
        shapes = []
        for x, term in pairs:
            spare = x.ndim - len(term.before) - len(term.after)
            if spare < 0 or (spare and "..." not in term.text):
                raise RuntimeError(
                    f"{op_name(self.op)}: {term.text!r} does not fit {list(x.shape)}"
                )
            shapes.append(x.shape[len(term.before) : len(term.before) + spare])
        batch, own = broadcast(*shapes)
        lengths = {d.letter: n for x, term in pairs for d, n in term.sizes(x) if not d.sign}
        # A letter with a ratio that this call does not settle cannot be split.
        whole = set(self.whole)

        def label(dim: _Dim, size: int | None) -> Label:
            if not dim.sign:
                return dim.letter
            if dim.amount == "?":
                small, large = sorted([size or 0, lengths.get(dim.letter, 0)])
                amount = small and large // small
            else:
                given = named.get(dim.amount) if dim.amount.isidentifier() else int(dim.amount)
                amount = given if isinstance(given, int) else 0
            if amount < 1:
                whole.add(dim.letter)
                return None
            return Ratio(dim.letter, *((amount, 1) if dim.sign == "*" else (1, amount)))

        def spelt(term: _Term, dots: list[Label], shape: Sequence[int] | None) -> list[Label]:
            dims = [*term.before, *(dots if "..." in term.text else ()), *term.after]
            sizes = [None] * len(dims) if shape is None else shape
            pairs = zip(dims, sizes, strict=True)
            return [label(dim, n) if isinstance(dim, _Dim) else dim for dim, n in pairs]

        inputs = {x: spelt(t, dots, x.shape) for (x, t), dots in zip(pairs, own, strict=True)}
        outputs = [spelt(term, batch, None) for term in self.outputs]
        several = outputs if len(outputs) > 1 else None
        added = [named.get(self.added or "")]
        return Dims(inputs, outputs[0], several, self.summed, added).keeping_whole(whole)


def _dims(terms: Sequence[_Term]) -> list[_Dim]:
    return [dim for term in terms for dim in term.before + term.after]


def _letters(terms: Sequence[_Term]) -> set[str]:
    return {dim.letter for dim in _dims(terms)}


def _most_tensors(op: Any) -> int | None:
    """The most terms that a call of the op can use, or None if there is no limit that we know."""
    known = list(by_python_names(op, variadic=True))
    if any(p.kind in VARIADIC or not p.type or "List[" in p.type for each in known for p in each):
        return None
    return max(map(len, known), default=None)
