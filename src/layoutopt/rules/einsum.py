"""The rule for Einsum, which reads and writes each operand in any order that its equation names."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from string import ascii_lowercase

from layoutopt.ir.dims import Dim
from layoutopt.ir.model import Node
from layoutopt.ir.names import Perm
from layoutopt.ir.operands import Unknown, einsum_terms
from layoutopt.ir.orders import Layout, as_perm, permuted, shape_after
from layoutopt.rules.axiswise import whole
from layoutopt.rules.choices import Choice, Context, Recipe, Rule, itself

_MAX_OPERANDS = 6


def einsum(node: Node, context: Context) -> Rule:
    inputs, output = einsum_terms(node)
    terms = [*inputs, output]
    shapes = [whole(value).shape for value in (*node.inputs, node.output(0))]
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes):
        for label, size in zip(term, shape):
            if label.isdigit() and sizes.setdefault(label, size) != size:
                raise Unknown("its ellipsis broadcasts")
    spare = [letter for letter in ascii_lowercase if not any(letter in term for term in terms)]
    if len(spare) < len(sizes) or len(terms) > _MAX_OPERANDS:
        raise Unknown("it has too many operands or labels")
    if any(len(set(term)) < len(term) for term in terms):
        raise Unknown("it takes a diagonal")
    labels = dict(zip(sizes, spare))
    seen = [{tuple(range(len(shape))): None} for shape in shapes]

    def recipe(perms: tuple[Perm, ...]) -> Recipe:
        *left, right = (
            "".join(labels.get(term[axis], term[axis]) for axis in perm)
            for term, perm in zip(terms, perms)
        )
        return [itself(node, attributes={"equation": f"{','.join(left)}->{right}"})]

    def propose(port: int, layout: Layout) -> Iterator[Choice]:
        perm = as_perm(shapes[port], layout)
        if perm is None and (moved := shape_after(shapes[port], layout.order)) is not None:
            perm = as_perm(shapes[port], Layout(layout.order, moved))
        if perm is None or perm in seen[port]:
            return
        seen[port][perm] = None
        for perms in product(*([perm] if i == port else each for i, each in enumerate(seen))):
            layouts = tuple(
                Layout(permuted(shape, each), tuple(shape[axis] for axis in each))
                for shape, each in zip(shapes, perms)
            )
            yield Choice(layouts, partial(recipe, perms))

    return Rule(tuple(range(len(inputs))), (0,), (propose,))
