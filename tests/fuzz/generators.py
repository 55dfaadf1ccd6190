"""The table of generators. Each adds one op, with random arguments, to a tensor."""

GENERATORS = {}
"""For each op, a function of the builder, a tensor and the op, which returns the op's result."""

PHRASES = {}
"""The generators that write several nodes which a pattern may match, and the opsets they suit."""


def generates(ops, domain=""):
    def register(function):
        GENERATORS.update({domain + op: function for op in ops.split()})
        return function

    return register


def phrase(name, *rewrites, opsets=range(11, 99)):
    """Registers a function of the builder and a tensor, whose nodes invite these `rewrites`.

    At times a tensor in their midst gets a second reader, or becomes an output.
    """

    def register(function):
        def generator(b, x, op):
            start = len(b.tensors)
            y = function(b, x)
            if b.chance(0.2) and (inner := b.tensors[start:]):
                b.loose.append(b.pick(*inner))
            b.invited.extend(rewrites)
            return y

        GENERATORS[name], PHRASES[name] = generator, opsets
        return function

    return register
