"""Spells symbolic dims with the names that the graph's inputs give them."""

from layoutopt.interface.declarations import DeclaredShape, declared_shape
from layoutopt.ir.dims import Atom, Dim, Shape, SymbolicDim, lone_atom
from layoutopt.ir.model import Graph

_LONGEST = 80  # a longer formula tells a reader no more than "unknown" does
_FORMS = {
    "sum": ("+", "({})"),
    "size": ("", "{}"),
    "floordiv": ("//", "({})"),
    "min": (",", "min({})"),
    "broadcast": (",", "max({})"),
}
"""For each kind of atom that has a formula, what stands between its arguments and round them."""


class DimFormatter:
    """Writes dims as Python expressions, such as ``64*batch*((height+1)//2)``."""

    def __init__(self, graph: Graph) -> None:
        self._whole: dict[Dim, str] = {}
        self._atoms: dict[Atom, str | None] = {}
        for value, info in zip(graph.inputs, graph.input_types):
            for dim, name in zip(value.shape or (), declared_shape(info) or ()):
                if isinstance(dim, SymbolicDim) and isinstance(name, str):
                    self._whole.setdefault(dim, name)
                    if len(dim.atoms) == 1 and not dim.atoms[0].name:
                        # Inference may have proven the dim to be a multiple of something.
                        part = name if dim.coefficient == 1 else f"({name}//{dim.coefficient})"
                        self._atoms.setdefault(dim.atoms[0], part)

    def shape(self, shape: Shape | None) -> DeclaredShape | None:
        return None if shape is None else tuple(map(self.dim, shape))

    def dim(self, dim: Dim | None) -> int | str | None:
        """Returns a number or a formula, or None if `dim` depends on a dim that has no name."""
        if not isinstance(dim, SymbolicDim):
            return dim
        text = self._whole.get(dim) or self._product(dim)
        bracketed = lone_atom(dim) and dim not in self._whole
        return text[1:-1] if text and bracketed and text[0] + text[-1] == "()" else text

    def _product(self, dim: Dim) -> str | None:
        if isinstance(dim, int):
            return str(dim)
        factors = [self._atom(atom) for atom in dim.atoms]
        return _joined("*", factors if dim.coefficient == 1 else [str(dim.coefficient), *factors])

    def _atom(self, atom: Atom) -> str | None:
        if atom not in self._atoms:
            self._atoms[atom] = self._formula(atom) if atom.kind in _FORMS else atom.name
        return self._atoms[atom]

    def _formula(self, atom: Atom) -> str | None:
        operator, form = _FORMS[atom.kind]
        terms = atom.args[::-1] if atom.kind == "sum" else atom.args
        text = _joined(operator, list(map(self._product, terms)))
        return text and form.format(text.replace("+-1*", "-").replace("+-", "-"))


def _joined(operator: str, parts: list[str | None]) -> str | None:
    text = operator.join(filter(None, parts))
    return None if None in parts or len(text) > _LONGEST else text
