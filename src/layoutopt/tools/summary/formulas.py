"""Spells symbolic dims with the names that the graph's inputs give them."""

from layoutopt.interface.declarations import DeclaredShape, declared_shape
from layoutopt.ir.dims import Atom, Dim, Shape, SymbolicDim, monomial
from layoutopt.ir.model import Graph

_LONGEST = 80  # a longer formula tells a reader no more than "unknown" does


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
        bracketed = dim.coefficient == 1 and len(dim.atoms) == 1 and dim not in self._whole
        return text[1:-1] if text and bracketed and text[0] + text[-1] == "()" else text

    def _product(self, dim: Dim) -> str | None:
        if isinstance(dim, int):
            return str(dim)
        factors = [self._atom(atom) for atom in dim.atoms]
        return _joined("*", factors if dim.coefficient == 1 else [str(dim.coefficient), *factors])

    def _atom(self, atom: Atom) -> str | None:
        # An atom sorts after the atoms inside it, so writing them in order needs no recursion.
        pending, found = [atom], set()
        while pending:
            if (inner := pending.pop()) not in self._atoms and inner not in found:
                found.add(inner)
                pending += [
                    a for dim in _parts(inner) if isinstance(dim, SymbolicDim) for a in dim.atoms
                ]
        for inner in sorted(found):
            self._atoms[inner] = self._formula(inner)
        return self._atoms[atom]

    def _formula(self, atom: Atom) -> str | None:
        parts = [self._product(dim) for dim in _parts(atom)]
        if atom.kind == "sum":
            text = _joined("+", parts[::-1])
            return text and f"({text.replace('+-1*', '-').replace('+-', '-')})"
        if atom.kind == "size":
            return parts[0]
        if atom.kind == "floordiv":
            text = _joined("//", parts)
            return text and f"({text})"
        if atom.kind in ("min", "broadcast"):
            text = _joined(",", parts)
            return text and f"{'min' if atom.kind == 'min' else 'max'}({text})"
        return atom.name


def _parts(atom: Atom) -> list[Dim]:
    if atom.kind == "sum":
        return [monomial(coefficient, atoms) for atoms, coefficient in atom.args]
    return list(atom.args)


def _joined(operator: str, parts: list[str | None]) -> str | None:
    text = operator.join(filter(None, parts))
    return None if None in parts or len(text) > _LONGEST else text
