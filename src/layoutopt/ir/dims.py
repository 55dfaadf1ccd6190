"""Symbolic dims: an integer, or an integer times a product of atoms.

An atom is an unknown integer, or an expression that is not a product (a sum, a rounded
quotient). Equal expressions are one object, so ``a == b`` means that two dims are proven equal,
and ``divide(a, b)`` succeeds only where `b` is proven to be a factor of `a`.

>>> h, w = symbol("h"), symbol("w")
>>> divide(64 * h * w, 8 * w)
8*h
>>> floordiv(h + (4 - h % 4) % 4, 4) * 4 == h + (4 - h % 4) % 4
True
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

NOMINAL_SIZE = 128
"""What a dim counts as when bytes are compared, if the sizes of the inputs do not tell."""

SIZE_OR_COPY = "size or copy"
"""The kind of atom that is its first argument, or its second if the first is 0."""

_MAX_TERMS = 16  # longer sums are left opaque, so that expansion cannot blow up
_MAX_FACTORS, _MAX_DEPTH, _LARGEST = 8, 12, 2**63
_serials = itertools.count()
_depth_of = operator.attrgetter("depth")


@dataclass(eq=False, slots=True, repr=False)
class Atom:
    """An integer that is known only by identity. Unless a symbol, it is a function of `args`."""

    kind: str
    args: tuple[Any, ...]
    nominal: float
    signed: bool
    name: str | None = None
    depth: int = 0
    is_guess: bool = False
    """Whether `nominal` does not follow from the inputs' sizes, as when the data decide it."""
    never_zero: bool = False
    """Whether the model fails on any input that makes this atom 0."""
    serial: int = field(default_factory=_serials.__next__)
    interned: dict[Hashable, Any] = field(default_factory=dict)
    """The expressions in which this is the youngest atom. They live no longer than their model."""

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        return self.name or f"?{self.serial}"


@dataclass(eq=False, slots=True, repr=False)
class SymbolicDim:
    """``coefficient * atoms[0] * atoms[1] ...``, with at least one atom. Made by `monomial`."""

    coefficient: int
    atoms: tuple[Atom, ...]

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, SymbolicDim):
            atoms = tuple(sorted(self.atoms + other.atoms))
            return monomial(self.coefficient * other.coefficient, atoms)
        return self if other == 1 else monomial(self.coefficient * other, self.atoms)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = _terms(self)
        for atoms, coefficient in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
        return _sum(terms)

    __rmul__ = __mul__
    __radd__ = __add__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __mod__(self, divisor: int) -> Dim:
        return self - floordiv(self, divisor) * divisor

    def __repr__(self) -> str:
        factors = [] if self.coefficient == 1 else [self.coefficient]
        return "*".join(map(repr, [*factors, *self.atoms]))


Dim = int | SymbolicDim
Shape = tuple[Dim, ...]
_Terms = dict[tuple[Atom, ...], int]


def monomial(coefficient: int, atoms: tuple[Atom, ...]) -> Dim:
    """The dim ``coefficient * prod(atoms)``; `atoms` is sorted."""
    if not atoms or not coefficient:
        return coefficient
    table, key = atoms[-1].interned, (coefficient, atoms)
    found: SymbolicDim | None = table.get(key)
    if found is None:
        found = table[key] = SymbolicDim(coefficient, atoms)
    return found


def symbol(name: str | None = None, nominal: float | None = None, signed: bool = False) -> Dim:
    """A new unknown, equal to nothing else. Unless `signed`, it is a size, so not negative."""
    size = NOMINAL_SIZE if nominal is None else _clamped(nominal)
    return monomial(1, (Atom("symbol", (), size, signed, name, is_guess=nominal is None),))


def similar(dim: Dim, scale: float = 1) -> Dim:
    """A new unknown size that is about `scale` times `dim`."""
    found = symbol(nominal=max(nominal(dim) * scale, 1))
    atoms_of(found)[0].is_guess = is_guess(dim)
    return found


def is_guess(dim: Dim) -> bool:
    return any(atom.is_guess for atom in atoms_of(dim))


def opaque(kind: str, args: tuple[Dim, ...], size: float, signed: bool = False) -> Dim:
    """The result of a function `kind` of `args`, of which at least one is symbolic."""
    atoms = [atom for dim in args for atom in atoms_of(dim)]
    table, key = max(atoms).interned, (kind, args)
    if key not in table:
        depth = 0 if kind == "large" else 1 + max(map(_depth_of, atoms))
        atom = Atom(kind, args, _clamped(size), signed, None, depth, any(map(is_guess, args)))
        table[key] = monomial(1, (atom,))
    found: SymbolicDim = table[key]
    return found


def next_serial() -> int:
    """Returns a mark in time: every atom that is made from now on has a higher serial."""
    return next(_serials)


def atoms_of(dim: Dim) -> tuple[Atom, ...]:
    return dim.atoms if isinstance(dim, SymbolicDim) else ()


def lone_atom(dim: Dim) -> Atom | None:
    """Returns the atom that `dim` consists of, if it has just one and a coefficient of 1."""
    is_lone = isinstance(dim, SymbolicDim) and dim.coefficient == 1 and len(dim.atoms) == 1
    return atoms_of(dim)[0] if is_lone else None


def numel(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def static(dims: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """`dims` if all are plain integers, otherwise None."""
    if dims is None:
        return None
    plain: Any = tuple(dims)
    return None if SymbolicDim in map(type, plain) else plain


def nominal(dim: Dim) -> float:
    if isinstance(dim, SymbolicDim):
        return dim.coefficient * min(math.prod(atom.nominal for atom in dim.atoms), _LARGEST)
    return dim


def never_negative(dim: Dim) -> bool:
    if isinstance(dim, SymbolicDim):
        return dim.coefficient > 0 and not any(atom.signed for atom in dim.atoms)
    return dim >= 0


def zero_factors(dim: Dim) -> set[Atom]:
    """The factors of `dim` that may be 0 in a run of the model."""
    return set(filter(_may_be_zero, atoms_of(dim)))


def intended(dim: Dim) -> Dim:
    """Returns the value of `dim` in a run where no Reshape copies a dim for a computed 0."""
    factors = (a.args[0] if a.kind == SIZE_OR_COPY else monomial(1, (a,)) for a in atoms_of(dim))
    return _coefficient(dim) * numel(factors)


def may_be_zero(dim: Dim) -> bool:
    return dim == 0 or any(map(_may_be_zero, atoms_of(dim)))


def _may_be_zero(atom: Atom) -> bool:
    if atom.kind == "sum" and not atom.never_zero and min(map(_coefficient, atom.args)) > 0:
        return atom.signed or all(map(may_be_zero, atom.args))
    return not atom.never_zero


def bounded(dim: Dim) -> Dim:
    """`dim`, or an atom that stands for it if it is too large or involved to compute with."""
    if isinstance(dim, int):
        return dim if -_LARGEST <= dim < _LARGEST else symbol(signed=True)
    shallow = max(map(_depth_of, dim.atoms)) <= _MAX_DEPTH
    if shallow and len(dim.atoms) <= _MAX_FACTORS and abs(dim.coefficient) < _LARGEST:
        return dim
    return opaque("large", (dim,), nominal(dim), not never_negative(dim))


def as_size(dim: Dim) -> Dim:
    """Returns the size of an axis whose length is computed as `dim`.

    A size is not negative. But that holds only where the node runs, so `dim` itself stays signed.
    """
    if isinstance(dim, int) or never_negative(dim):
        return dim
    if dim.coefficient > 1:
        return dim.coefficient * as_size(monomial(1, dim.atoms))
    return opaque("size", (dim,), max(nominal(dim), 1))


def not_negative(dim: Dim) -> Dim:
    """Returns `dim`, which the caller has shown not to be negative for any input."""
    atoms = atoms_of(dim)
    if len(atoms) == 1 and atoms[0].signed and _coefficient(dim) > 0:
        atoms[0].signed = False
    return dim


def cancel(left: Dim, right: Dim) -> tuple[Dim, Dim]:
    """Returns both dims with their common factors taken out. Neither of them may be 0."""
    common = math.gcd(_coefficient(left), _coefficient(right))
    kept, other = [], list(atoms_of(right))
    for atom in atoms_of(left):
        if atom in other:
            other.remove(atom)
        else:
            kept.append(atom)
    return (
        monomial(_coefficient(left) // common, tuple(kept)),
        monomial(_coefficient(right) // common, tuple(other)),
    )


def without_common_terms(left: Dim, right: Dim) -> tuple[Dim, Dim]:
    """``(a + c, b + c)`` becomes ``(a, b)``. Any other pair comes back as it is."""
    first, second = _terms(left), _terms(right)
    own = [monomial(c, atoms) for atoms, c in first.items() if second.get(atoms) != c]
    other = [monomial(c, atoms) for atoms, c in second.items() if first.get(atoms) != c]
    is_single = len(own) == len(other) == 1 < min(len(first), len(second))
    return (own[0], other[0]) if is_single else (left, right)


def divide(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if `divisor` is proven to divide `dim`."""
    if divisor == 1:
        return dim
    if divisor == 0:
        return None
    if isinstance(dim, int):
        return dim // divisor if isinstance(divisor, int) and dim % divisor == 0 else None
    if isinstance(divisor, int):
        quotient, rest = divmod(dim.coefficient, divisor)
        return None if rest else monomial(quotient, dim.atoms)
    part, sign = cancel(dim, divisor)
    return part * sign if sign in (1, -1) else None


def floordiv(dim: Dim, divisor: int) -> Dim:
    """``dim // divisor`` for a positive divisor, in a normal form."""
    if isinstance(dim, int):
        return dim // divisor
    if (exact := divide(dim, divisor)) is not None:
        return exact
    terms = _terms(dim)
    whole = _sum({atoms: c // divisor for atoms, c in terms.items()})
    rest = {atoms: c % divisor for atoms, c in terms.items() if c % divisor}
    offset = rest.pop((), 0)
    if not rest:
        return whole
    if (atom := lone_atom(_sum(rest))) and atom.kind == "floordiv":
        inner, step = atom.args  # (x // a + k) // b is (x + k*a) // (a*b)
        return whole + floordiv(inner + offset * step, step * divisor)
    inner = _sum({**rest, (): offset})
    size = max(nominal(inner) // divisor, 1)
    return whole + opaque("floordiv", (inner, divisor), size, not never_negative(inner))


def minimum(left: Dim, right: Dim) -> Dim:
    if never_negative(right - left):
        return left
    if never_negative(left - right):
        return right
    signed = not (never_negative(left) and never_negative(right))
    return opaque("min", _sorted([left, right]), min(nominal(left), nominal(right)), signed)


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that two axes broadcast to. A symbolic one may turn out to be 1."""
    if left == right or right == 1:
        return left
    if left == 1 or (isinstance(right, int) and not isinstance(left, int)):
        return right
    if isinstance(left, int):
        return left
    members = _sorted(dict.fromkeys([*_broadcast_members(left), *_broadcast_members(right)]))
    if len(members) > _MAX_TERMS:
        members = _sorted([left, right])
    return opaque("broadcast", members, max(map(nominal, members)))


def unstretched(dim: Dim, whole: Dim) -> Dim:
    """If `dim` is the broadcast of a factor of `whole` with other dims, returns that factor."""
    return next((each for each in (dim, *_broadcast_members(dim)) if divide(whole, each)), dim)


def _broadcast_members(dim: Dim) -> tuple[Dim, ...]:
    atom = lone_atom(dim)
    return atom.args if atom and atom.kind == "broadcast" else (dim,)


def _sorted(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=lambda dim: (atoms_of(dim), _coefficient(dim))))


def _coefficient(dim: Dim) -> int:
    return dim.coefficient if isinstance(dim, SymbolicDim) else dim


def _clamped(size: float) -> float:
    return max(min(size, _LARGEST), -_LARGEST)


def _terms(dim: Dim) -> _Terms:
    """`dim` multiplied out, as a coefficient for each product of atoms."""
    terms: _Terms = {(): _coefficient(dim)}
    for atom in atoms_of(dim):
        expand = atom.kind == "sum" and len(terms) * len(atom.args) <= _MAX_TERMS
        grown: _Terms = {}
        for atoms, coefficient in terms.items():
            for term in atom.args if expand else [monomial(1, (atom,))]:
                key = tuple(sorted(atoms + atoms_of(term)))
                grown[key] = grown.get(key, 0) + coefficient * _coefficient(term)
        terms = grown
    return terms


def _sum(terms: _Terms) -> Dim:
    """The sum of `terms`, with whatever they have in common factored out."""
    parts = [monomial(coefficient, atoms) for atoms, coefficient in terms.items() if coefficient]
    if len(parts) <= 1:
        return parts[0] if parts else 0
    shared = reduce(operator.and_, (Counter(atoms_of(part)) for part in parts))
    common = monomial(math.gcd(*map(_coefficient, parts)), tuple(shared.elements()))
    rest = _sorted(cancel(part, common)[0] for part in parts)
    total = opaque("sum", rest, sum(map(nominal, rest)), not all(map(never_negative, rest)))
    if any(bounded(part) != part for part in rest):
        atoms_of(total)[0].depth = _MAX_DEPTH + 1
    return common * total
