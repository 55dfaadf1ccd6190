"""Equalities between dims that hold because the model would fail to run otherwise."""

import numpy as np

from layoutopt.ir.dims import (
    Atom,
    Dim,
    Shape,
    SymbolicDim,
    atoms_of,
    bounded,
    cancel,
    divide,
    lone_atom,
    monomial,
    nominal,
    opaque,
    similar,
    symbol,
    without_common_terms,
    zero_factors,
)
from layoutopt.ir.model import Value


class Facts:
    """What one scope has proven. A branch may not run, so its facts never leave it."""

    def __init__(self, always_runs: bool = False) -> None:
        self.always_runs = always_runs
        self.bound: dict[Atom, Dim] = {}
        self.doubted: set[Atom] = set()
        """The atoms that kept a fact from being proven, because they might be 0."""
        self.contradicted = False
        """Whether some node of the scope is sure to fail."""

    def resolve(self, dim: Dim) -> Dim:
        """`dim` with every atom that is known to equal something else replaced."""
        while isinstance(dim, SymbolicDim) and not self.bound.keys().isdisjoint(dim.atoms):
            atoms, dim = dim.atoms, dim.coefficient
            for atom in atoms:
                dim = dim * self.bound.get(atom, monomial(1, (atom,)))
            dim = bounded(dim)
        return dim

    def resolve_shape(self, shape: Shape) -> Shape:
        for dim in shape:
            if type(dim) is SymbolicDim and not self.bound.keys().isdisjoint(dim.atoms):
                return tuple(map(self.resolve, shape))
        return shape

    def apply(self, value: Value) -> None:
        if value.shape:
            value.shape = self.resolve_shape(value.shape)
        data = value.data
        if data is not None and data.dtype.hasobject:
            entries = tuple(data.flat)
            if (resolved := self.resolve_shape(entries)) != entries:
                value.data = np.array(resolved, object).reshape(data.shape)

    def equate(self, left: Dim, right: Dim) -> Dim:
        """Records that two sizes are equal, where that defines an atom, and returns the size."""
        if left == right:
            return left
        left, right = self.resolve(left), self.resolve(right)
        if (rests := without_common_terms(left, right)) != (left, right):
            self.equate(*rests)  # for example, past keys and values that gain the same tokens
        if left != right and left != 0 and right != 0:
            self.contradicted |= isinstance(left, int) and isinstance(right, int)
            sides = cancel(left, right)
            # Where a common factor is 0, the two are equal whatever the other factors are.
            if common := zero_factors(divide(left, sides[0]) or 1):
                self.doubted |= common
            elif not self._define(*sides):
                self._make_exact(*sides)
        return right if isinstance(right, int) else self.resolve(left)

    def rule_out_zero(self, dim: Dim) -> None:
        """Records that the scope fails if `dim` is 0."""
        for atom in atoms_of(dim) if self.always_runs else ():
            atom.never_zero = True

    def quotient(self, total: Dim, known: Dim) -> Dim:
        """The size that a -1 in a Reshape stands for."""
        if known == 0 or total == 0:
            return 0 if isinstance(known, int) and known else symbol()
        rest, divisor = cancel(total, known)
        if divisor == 1:
            return rest
        if isinstance(rest, SymbolicDim) and isinstance(divisor, int) and len(rest.atoms) == 1:
            part = similar(monomial(1, rest.atoms), 1 / divisor)
            self.bound[rest.atoms[0]] = part * divisor
            return part * rest.coefficient
        size = max(nominal(rest) / (nominal(divisor) or 1), 1)
        if isinstance(rest, int) and isinstance(divisor, int):
            return symbol(nominal=size)
        return opaque("quotient", (rest, divisor), size)  # one atom in every pass

    def _define(self, left: Dim, right: Dim) -> bool:
        """Binds a side that is a lone atom to the other side. If both are, it binds the younger."""
        meanings = {lone_atom(left): right, lone_atom(right): left}
        if atom := max(filter(None, meanings), default=None):
            self.bound[atom] = meanings[atom]
        return atom is not None

    def _make_exact(self, before: Dim, after: Dim) -> None:
        """``h * w == 16 * (h // 4) * (w // 4)`` can hold only if neither division rounds."""
        trial = Facts()
        for atom in atoms_of(after):
            if atom.kind == "floordiv" and (inner := lone_atom(atom.args[0])):
                trial.bound[inner] = monomial(atom.args[1], (atom,))
        usable = all(atom in atoms_of(before) for atom in trial.bound)
        if usable and trial.resolve(before) == after:
            self.bound.update(trial.bound)
