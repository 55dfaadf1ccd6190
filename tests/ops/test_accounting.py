"""An operand or attribute that a rule does not account for keeps the op as it is."""

import numpy as np
import onnx
import pytest

import layoutopt
from layoutopt.ops.registry import OPS
from layoutopt.serde.importer import NEWEST_OPSET
from models import MICROSOFT, codes, left, optimized, parse

SWAP = "Transpose <perm = [0, 2, 1, 3]>"


def between_swaps(layer, **keywords):
    body = f"a = {SWAP} (x) b = {layer} y = {SWAP} (b)"
    return parse(f"(float[2,3,3,4] x) => (float[2,3,3,?] y) {{ {body} }}", **keywords)


@pytest.mark.parametrize(("shape", "wanted"), [((), 0), ((5,), 0), ((3, 1), 2), ((3, 1, 1), 2)])
def test_a_scale_for_each_row_holds_a_fused_product(shape, wanted):
    scales = (np.arange(np.prod(shape), dtype="f").reshape(shape) + 1) / 50
    layer = "com.microsoft.DynamicQuantizeMatMul(a, w, s)"
    model = between_swaps(layer, imports=MICROSOFT, w=codes(4, 5), s=np.asarray(scales, "f"))
    assert left(model) == wanted


@pytest.mark.parametrize(("attribute", "wanted"), [("alpha = 1.5", 0), ("along = 1", 2)])
def test_an_attribute_from_a_newer_runtime_holds_the_op(attribute, wanted):
    model = between_swaps(f"com.microsoft.QuickGelu <{attribute}> (a)", imports=MICROSOFT)
    assert layoutopt.optimize(model).report.after.transposes == wanted


def test_the_rules_account_for_every_attribute_of_the_standard():
    missing = {
        (schema.name, name)
        for op, family in OPS.items()
        for opset in range(7, NEWEST_OPSET + 1)
        if family.rule and onnx.defs.has(op, opset)
        for schema in [onnx.defs.get_schema(op, opset)]
        for name in schema.attributes.keys() - set(family.attributes.split())
    }
    assert not missing


def test_scales_per_axis_get_no_axis_attribute_before_opset_13():
    model = parse(
        """(float[2,4,5,3] x) => (float[2,4,5,3] y) { t = TO_FIRST (x)
        q = QuantizeLinear(t, s, z) u = DequantizeLinear(q, s, z) y = TO_LAST (u) }""",
        opset=11,
        s=np.float32([0.5, 0.25, 0.125]),
        z=np.uint8([128, 120, 100]),
    )
    assert left(model) == 2


def test_a_pattern_copies_no_attribute_that_a_caller_sets():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[2,2,1,3] x, float[2,1] e) => (float[2,1] y) { y = local.head <slope = 0.3> (x, e) }
        <domain: "local", opset_import: ["" : 17]>
        head <slope> (x, e) => (y) {
            w = Constant <value = float[7,1] {1, -2, 3, -4, 5, 6, -7}> ()
            t = Transpose <perm = [0, 2, 3, 1]> (x) f = Flatten(t) c = Concat <axis = 1> (e, f)
            a = Elu <alpha: float = @slope> (c) y = MatMul(a, w) }""")
    assert optimized(model).report.after.transposes <= 1
