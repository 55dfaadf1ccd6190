"""Writes symbolic dims down: as constants where it can, else read off what is at hand."""

from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from onnx import TensorProto

from layoutopt.files.weights import Array
from layoutopt.ir.dims import (
    SIZE_OR_COPY,
    Atom,
    Dim,
    Shape,
    SymbolicDim,
    atoms_of,
    divide,
    monomial,
    opaque,
    static,
)
from layoutopt.ir.model import Value
from layoutopt.ops.registry import OPS
from layoutopt.rewrite.builder import Builder


class Unbuildable(Exception):
    """A size that the plan needs cannot be computed at that point of the graph."""


class _Merit(IntEnum):
    """Where to read a dim, best first. A new Shape node can break a runtime's fusion."""

    ALREADY_MEASURED = 0
    COMPUTED = 1
    BETWEEN_FUSIONS = 2
    ANYWHERE = 3


class _Place(NamedTuple):
    merit: _Merit
    holder: Value
    position: int
    in_shape: bool
    """The dim is an axis of `holder`, rather than one of its entries."""


class DimWriter:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._places: dict[Dim, _Place] = {}
        self._by_atoms: dict[tuple[Atom, ...], SymbolicDim] = {}
        self._vectors: dict[Shape, Value] = {}
        self._indexed = 0

    def note_input(self, value: Value) -> None:
        self._note_shape(value, _Merit.ALREADY_MEASURED)
        self._note_entries(value, _Merit.COMPUTED)

    def existing(self, dims: Shape) -> Value | None:
        """An int64 vector that already holds exactly `dims`."""
        self._catch_up()
        return self._vectors.get(dims)

    def tensor(self, data: Array, dtype: int, subject: Value | None = None) -> Value:
        """A tensor that holds symbolic `data`."""
        builder, dims = self.builder, tuple(data.flat)
        if not data.shape and (place := self._place(dims[0], subject)):
            result = self._gather(self._vector_at(place), place.position)
        else:
            result = self.vector(dims, subject)
            if data.ndim != 1:
                target = builder.integers(data.shape, "shape")
                result = builder.add("Reshape", [result, target], self._value())
        if dtype != TensorProto.INT64:
            result = builder.add("Cast", [result], builder.value("sizes", dtype), to=dtype)
        return result

    def vector(self, dims: Shape, subject: Value | None = None) -> Value:
        """An int64 vector of `dims`. `subject` is a tensor that may be measured for free."""
        if (plain := static(dims)) is not None:
            return self.builder.integers(plain, "shape")
        if (found := self.existing(dims)) is None:
            found = self._vectors[dims] = self._build(dims, subject)
        return found

    def is_at_hand(self, dim: Dim, subject: Value | None = None) -> bool:
        """Whether `dim` can be read off something, with no arithmetic."""
        return isinstance(dim, int) or self._place(dim, subject) is not None

    def can_write(self, dim: Dim, subject: Value | None = None) -> bool:
        return self.is_at_hand(dim, subject) or self._formula(dim) is not None

    def _build(self, dims: Shape, subject: Value | None) -> Value:
        places = [None if isinstance(dim, int) else self._place(dim, subject) for dim in dims]
        for tensor in (subject, *(place.holder for place in places if place and place.in_shape)):
            if len(dims) > 1 and tensor and tensor.shape and set(dims) <= set(tensor.shape):
                measured = self._measure(tensor)
                return self._pick(measured, list(map(tensor.shape.index, dims)), tensor.shape)

        def run(index: int) -> object:
            """Neighbours that are all constant, or all from one holder, are written together."""
            if place := places[index]:
                return place.holder, place.in_shape
            return None if isinstance(dims[index], int) else index

        runs = [list(group) for _, group in groupby(range(len(dims)), run)]
        if len(runs) > 1:
            parts = [self.vector(tuple(dims[index] for index in each), subject) for each in runs]
            return self.builder.add("Concat", parts, self._value(), axis=0)
        if (first := places[0]) is None:
            return self._compute(dims[0])
        holder = first.holder
        entries = holder.shape if first.in_shape or holder.data is None else tuple(holder.data.flat)
        positions = [place.position for place in places if place]
        return self._pick(self._vector_at(first), positions, entries or ())

    def _formula(self, dim: Dim) -> tuple[str, list[Dim]] | None:
        """An op and operands that give `dim`, each of them simpler and writable in turn."""
        self._catch_up()
        atoms = atoms_of(dim)
        if known := self._by_atoms.get(atoms):
            if (factor := divide(dim, known)) is not None:
                return "Mul", [known, factor]
            if (divisor := divide(known, dim)) is not None:
                return "Div", [known, divisor]
            return "Mul", [monomial(1, atoms), divide(dim, monomial(1, atoms)) or 1]
        for part in self._by_atoms:
            rest = divide(dim, monomial(1, part))
            if rest is not None and self.can_write(rest):
                return "Mul", [monomial(1, part), rest]
        if len(atoms) == 1 and atoms[0].kind == "sum":
            scale = divide(dim, monomial(1, atoms)) or 1
            terms = [term * scale for term in atoms[0].args]
            if all(map(self.can_write, terms)):
                return "Add", terms
        if len(atoms) == 1 and atoms[0].kind in (SIZE_OR_COPY, "div"):
            (left, right), alone = atoms[0].args, monomial(1, atoms)
            if not self.can_write(left) or not self.can_write(right):
                return None
            if dim != alone:
                return "Mul", [alone, divide(dim, alone) or 1]
            if atoms[0].kind == "div":
                return "Div", [left, right]
            # The quotient is 1 only at 0. onnxruntime would take a product by 1 / n for a division.
            return "Add", [left, right * opaque("div", (2, left + 2), 0)]
        return None

    def _compute(self, dim: Dim) -> Value:
        formula = self._formula(dim)
        if formula is None:
            raise Unbuildable
        result, *others = (self.vector((operand,)) for operand in formula[1])
        for other in others:
            result = self.builder.add(formula[0], [result, other], self._value())
        return result

    def _place(self, dim: Dim, subject: Value | None) -> _Place | None:
        self._catch_up()
        place = self._places.get(dim)
        unmeasured = place is None or place.merit > _Merit.ALREADY_MEASURED
        if unmeasured and subject and subject.shape and dim in subject.shape:
            return _Place(_Merit.ALREADY_MEASURED, subject, subject.shape.index(dim), True)
        return place

    def _vector_at(self, place: _Place) -> Value:
        holder = place.holder
        if place.in_shape:
            return self._measure(holder)
        assert holder.data is not None
        entries = tuple(holder.data.flat)
        if entries not in self._vectors:
            flat = holder
            if holder.dtype != TensorProto.INT64:
                flat = self.builder.add("Cast", [flat], self._value(), to=TensorProto.INT64)
            if holder.data.ndim != 1:
                target = self.builder.integers([-1], "shape")
                flat = self.builder.add("Reshape", [flat, target], self._value())
            self._vectors[entries] = flat
        return self._vectors[entries]

    def _measure(self, tensor: Value) -> Value:
        assert tensor.shape is not None
        if tensor.shape not in self._vectors:
            self._vectors[tensor.shape] = self.builder.add("Shape", [tensor], self._value())
            self._note_shape(tensor, _Merit.ALREADY_MEASURED)
        return self._vectors[tensor.shape]

    def _pick(self, vector: Value, positions: list[int], entries: Shape) -> Value:
        whole = tuple(entries[position] for position in positions) == entries
        return vector if whole else self._gather(vector, positions)

    def _gather(self, vector: Value, positions: list[int] | int) -> Value:
        indexes = self.builder.integers(positions, "indices")
        return self.builder.add("Gather", [vector, indexes], self._value())

    def _value(self) -> Value:
        return self.builder.value("sizes", TensorProto.INT64)

    def _catch_up(self) -> None:
        """Indexes the nodes built since the last question. A static model never asks one."""
        nodes = self.builder.nodes
        for node in nodes[self._indexed :]:
            if OPS[node.op].ends_fusion and (read := node.input(0)):
                grouped = read.producer and OPS[read.producer.op].dequantizes
                self._note_shape(read, _Merit.ANYWHERE if grouped else _Merit.BETWEEN_FUSIONS)
            for value in filter(None, node.outputs):
                quantized = OPS[node.op].quantizes
                self._note_shape(value, _Merit.BETWEEN_FUSIONS if quantized else _Merit.ANYWHERE)
                measured = node.op == "Shape"
                self._note_entries(value, _Merit.ALREADY_MEASURED if measured else _Merit.COMPUTED)
        self._indexed = len(nodes)

    def _note_shape(self, value: Value, merit: _Merit) -> None:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, SymbolicDim):
                self._note(dim, _Place(merit, value, axis, True))

    def _note_entries(self, value: Value, merit: _Merit) -> None:
        data = value.data
        if data is not None and data.dtype == object:
            if data.ndim == 1 and value.dtype == TensorProto.INT64:
                self._vectors.setdefault(tuple(data), value)
            for index, dim in enumerate(data.flat):
                if isinstance(dim, SymbolicDim):
                    self._note(dim, _Place(merit, value, index, False))

    def _note(self, dim: SymbolicDim, place: _Place) -> None:
        if dim not in self._places or place.merit < self._places[dim].merit:
            self._places[dim] = place
            self._by_atoms.setdefault(dim.atoms, dim)
