"""Small models, each with a Transpose that stays for a known cause."""

import numpy as np
from onnx import numpy_helper, parser

TO_FIRST, TO_LAST = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"


def build(text, opset=18, **weights):
    """A model from its graph in ONNX text. Each keyword gives the shape of a random weight."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "my" : 1]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        array = np.array(random.uniform(0.5, 1.5, shape), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def pooled():
    """A channels-last input and output round a pool, with free layers on either side."""
    return build(f"""g (float[2,8,10,3] x) => (float[2,4,5,3] y) {{
        scaled = Mul(x, x)
        first = {TO_FIRST}(scaled)
        pool = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (first)
        last = {TO_LAST}(pool)
        doubled = Add(last, last)
        y = Sigmoid(doubled) }}""")


def between_pools(middle, opset=18, inputs="", functions="", **weights):
    """`middle` leads from `a` to `b`, both [2,5,7,3]. Round it all is channels-first."""
    text = f"""g (float[2,3,5,7] x {inputs}) => (float[2,3,5,7] y) {{
        before = MaxPool <kernel_shape = [1, 1]> (x)
        a = {TO_LAST}(before)
        {middle}
        back = {TO_FIRST}(b)
        y = AveragePool <kernel_shape = [1, 1]> (back) }} {functions}"""
    return build(text, opset, **weights)


def looped():
    """A Transpose that must stay in a branch, and one in a function."""
    text = """g (float[2,3,5] x, bool flag) => (float[2,5,3] y, float[3,2,5] z) {
        y = If (flag) <
            then_branch = yes () => (float[2,5,3] p) {
                n = LayerNormalization(x, five)
                t = Transpose <perm = [0, 2, 1]> (n)
                p = LayerNormalization(t, three) },
            else_branch = no () => (float[2,5,3] q) {
                shape = Constant <value_ints = [2, 5, 3]> ()
                q = ConstantOfShape(shape) }>
        z = my.Turn(x) }
        <domain: "my", opset_import: ["" : 18]>
        Turn (v) => (w) { w = Transpose <perm = [1, 0, 2]> (v) }"""
    return build(text, five=(5,), three=(3,))
