"""Einsum, which reads and writes each operand in any order that its equation names."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from string import ascii_lowercase

from layoutopt.ir.dims import Dim, Shape, broadcast, may_be_zero, numel
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.names import Perm
from layoutopt.ir.operands import Unknown, input_shape, shape_of
from layoutopt.ir.orders import Layout, as_perm, shape_after, transposed
from layoutopt.ops.registry import ANY_LAYOUT, Family, define
from layoutopt.rules.axiswise import whole
from layoutopt.rules.rule import Candidate, Context, Recipe, Rule, edited

_MAX_OPERANDS = 6


def _terms(node: Node) -> tuple[list[list[str]], list[str]]:
    """An Einsum's labels for each input and for the output. An ellipsis becomes digits."""
    left, arrow, right = node.attribute("equation", "").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        raise Unknown("its equation does not fit its inputs")
    ranks = [len(input_shape(node, index)) for index in range(len(terms))]
    hidden = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms)]
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        if any(map(str.isupper, once)) and any(map(str.islower, once)):
            raise Unknown("runtimes order its implicit output differently")
        right = "..." + "".join(once)
    dots = "0123456789"[: max(0, *hidden)]
    inputs = [list(t.replace("...", dots[len(dots) - n :])) for t, n in zip(terms, hidden)]
    output = list(right.replace("...", dots))
    labels = {label for term in inputs for label in term}
    if list(map(len, inputs)) != ranks or "." in labels or not labels.issuperset(output):
        raise Unknown("its equation does not fit its inputs")
    return inputs, output


def _result_shape(node: Node, facts: Facts) -> Shape:
    inputs, output = _terms(node)
    sizes: dict[str, Dim] = {}
    for index, term in enumerate(inputs):
        for label, dim in zip(term, input_shape(node, index)):
            sizes[label] = broadcast(sizes.get(label, 1), dim)
    return tuple(sizes[label] for label in output)


def _rule(node: Node, context: Context) -> Rule:
    inputs, output = _terms(node)
    terms = [*inputs, output]
    shapes = [whole(value).shape for value in (*node.inputs, node.output(0))]
    if any(may_be_zero(dim) for shape in shapes for dim in shape):
        raise Unknown("an operand may be empty, and onnxruntime then crashes on some equations")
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
        return edited(node, equation=f"{','.join(left)}->{right}")

    def propose(port: int, layout: Layout) -> Iterator[Candidate]:
        perm = as_perm(shapes[port], layout)
        if perm is None and (moved := shape_after(shapes[port], layout.order)) is not None:
            perm = as_perm(shapes[port], Layout(layout.order, moved))
        if perm is None or perm in seen[port]:
            return
        seen[port][perm] = None
        for perms in product(*([perm] if i == port else each for i, each in enumerate(seen))):
            layouts = tuple(map(transposed, shapes, perms))
            yield Candidate(layouts, partial(recipe, perms), ("einsum-reordered",))

    return Rule(tuple(range(len(inputs))), (0,), (propose,))


def _mult_adds(node: Node) -> Dim:
    """Operands are contracted in pairs from the left; a pair costs the product of its indices."""
    terms, result = _terms(node)
    held, *operands = (dict(zip(term, shape_of(value))) for term, value in zip(terms, node.inputs))
    total: Dim = 0
    for position, operand in enumerate(operands, 2):
        pair = {i: broadcast(held.get(i, 1), operand.get(i, 1)) for i in held | operand}
        total += numel(pair.values())
        needed = set(result).union(*terms[position:])
        held = {index: size for index, size in pair.items() if index in needed}
    return total


define(
    "Einsum",
    Family(
        f"{ANY_LAYOUT}, with its equation rewritten",
        _rule,
        attributes="equation",
        shape=_result_shape,
        mult_adds=_mult_adds,
    ),
)
