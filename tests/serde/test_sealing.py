"""A model that loaded and passed the checker still does, however unusually it is written."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import layoutopt
from models import MICROSOFT, integers, left, optimized, parse

LOCAL = ', "local" : 1'
PAIR = "a = TO_LAST (x) b = Mul(a, k) y = TO_FIRST (b)"


def pair(**keywords):
    return parse(f"(float[n,3,4,5] x) => (float[n,3,4,5] y) {{ {PAIR} }}", k=(3,), **keywords)


@pytest.mark.parametrize(("first", "last", "kept"), [(12, 18, 0), (18, 12, 2)])
def test_the_standard_domain_may_be_imported_twice(first, last, kept):
    """A Softmax means something else before opset 13. Runtimes agree only if the last is higher."""
    text = """(float[n,3,4,5] x) => (float[n,3,4,5] y)
        { a = TO_LAST (x) b = Softmax <axis = 2> (a) y = TO_FIRST (b) }"""
    report = optimized(parse(text, opset=first, imports=f', "" : {last}')).report
    assert report.after.transposes == kept
    assert any("several versions" in each for each in report.warnings) == bool(kept)


def test_nothing_is_renamed_in_the_body_of_an_unknown_op():
    model = parse(
        f"""(float[n,3,4,5] x) => (float[n,3,4,5] y, float[?] z) {{ {PAIR}
        z = local.Search <decoder = step (float[2,3,4,5] x) => (float[2,3,4,5] y)
            {{ a = TO_LAST (x) b = Relu(a) y = TO_FIRST (b) }}> (x) }}""",
        imports=LOCAL,
        k=(3,),
    )
    after = layoutopt.optimize(model).model
    assert [node.op_type for node in after.graph.node] == ["Mul", "Search"]
    assert after.graph.node[-1] == model.graph.node[-1]


FUNCTIONS = {
    "an older opset": """z = local.F(x, k) } <domain: "local", opset_import: ["" : 17]>
        F (p, g) => (q) { t = TO_LAST (p) u = LayerNormalization(t, g) q = TO_FIRST (u) }""",
    "an omitted input": """z = local.F(x, steps) } <domain: "local", opset_import: ["" : 18]>
        F (p, scales, sizes) => (q)
        { t = TO_LAST (p) u = Resize(t, "", scales, sizes) q = TO_FIRST (u) }""",
    "an input omitted by one caller": """v = local.F(x, low) z = local.F(v) }
        <domain: "local", opset_import: ["" : 18]>
        F (p, least) => (q) { t = TO_LAST (p) u = Clip(t, least) q = TO_FIRST (u) }""",
    "a default graph": """z = local.F(x, yes) } <domain: "local", opset_import: ["" : 18]>
        F <arm: graph = default () => (float[?,?,?,?] r) { r = Abs(u) }> (p, c) => (q) {
        t = TO_LAST (p) u = Sin(t) v = TO_FIRST (u)
        w = If (c) <then_branch: graph = @arm, else_branch: graph = @arm>
        m = ReduceMax(w) q = Add(v, m) }""",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_unusual_function_still_loads_and_holds_up_nothing_else(name):
    model = parse(
        f"(float[n,3,4,5] x) => (float[n,3,4,5] y, float[?,?,?,?] z) {{ {PAIR} {FUNCTIONS[name]}",
        imports=LOCAL,
        ir_version=10,
        k=(3,),
        steps=np.float32([1, 2, 3, 1]),
        low=np.float32(0.3),
        yes=np.array(True),
    )
    assert left(model, rewrite_ops=True) <= 2


def test_a_sparse_initializer_of_a_body_keeps_its_readers():
    model = parse(
        f"""(float[n,3,4,5] x, bool c) => (float[n,3,4,5] y, float[?,?,?,?] z) {{
        {PAIR} z = If (c) <then_branch = yes () => (float[?,?,?,?] p) {{ p = Sub(x, y) }},
                    else_branch = no () => (float[?,?,?,?] q) {{ q = Abs(x) }}> }}""",
        k=(3,),
    )
    values, places = np.float32([2, 7]), integers(1, 3)
    model.graph.node[-1].attribute[0].g.sparse_initializer.append(
        helper.make_sparse_tensor(
            numpy_helper.from_array(values, "y"), numpy_helper.from_array(places), [5]
        )
    )
    assert left(model) == 0


def test_an_output_that_is_declared_wrongly_still_passes_the_checker():
    """onnx cannot see the mistake through the shape arithmetic, so that must not be folded."""
    model = parse(
        """(float[2,4,5,3] x) => (float[6,20] y) {
        a = TO_FIRST (x) b = Relu(a) c = TO_LAST (b) all = Shape(a) s = Gather(all, two)
        target = Concat <axis = 0> (s, rest) y = Reshape(c, target) }""",
        rest=integers(-1),
        two=integers(0, 1),
        opset=11,
    )
    onnx.checker.check_model(model, full_check=True)
    onnx.checker.check_model(optimized(model).model, full_check=True)


def test_a_sharding_spec_keeps_its_tensor_and_axis():
    model = pair(ir_version=11)
    model.configuration.add(name="pair", num_devices=2)
    sharded = model.graph.node[1].device_configurations.add(configuration_id="pair")
    sharded.sharding_spec.add(tensor_name="b").sharded_dim.add(axis=1)
    assert model.graph.node[1] in layoutopt.optimize(model).model.graph.node


@pytest.mark.parametrize("annotated", ["x", "b"])
def test_an_annotation_keeps_the_tensors_that_it_names(annotated):
    model = pair()
    note = model.graph.quantization_annotation.add(tensor_name=annotated)
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="k")
    graph = optimized(model).model.graph
    assert list(graph.quantization_annotation) == [note]
    assert model.graph.initializer[0] in graph.initializer
    assert annotated in {name for node in graph.node for name in (*node.input, *node.output)}


def test_an_op_that_is_declared_elementwise_may_change_the_type():
    model = parse(
        """(int32[n,3,4,5] x) => (float[n,3,4,5] y) <uint32[n,4,5,3] b> {
        a = TO_LAST (x) b = com.microsoft.MurmurHash3(a) c = Cast <to = 1> (b)
        y = TO_FIRST (c) }""",
        imports=MICROSOFT,
    )
    assert left(model, elementwise="com.microsoft.MurmurHash3") == 0
