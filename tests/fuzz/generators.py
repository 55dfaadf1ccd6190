"""The table of generators. Each adds one op, with random arguments, to a tensor."""

GENERATORS = {}
"""For each op, a function of the builder, a tensor and the op, which returns the op's result."""


def generates(ops, domain=""):
    def register(function):
        GENERATORS.update({domain + op: function for op in ops.split()})
        return function

    return register
