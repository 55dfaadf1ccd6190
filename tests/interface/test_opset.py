import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from layoutopt import OptionError, optimize
from layoutopt.interface.opset import NEWEST_LOADED, WITHOUT_KERNEL_FROM
from models import RUNTIME_VERSION, integers, left, ops, optimized, parse

SOFTMAX = """(float[n,3,4,5] x) => (float[n,3,4,5] y)
    { a = TO_LAST (x) b = Mul(a, k) c = Softmax <axis = 3> (b) y = TO_FIRST (c) }"""


def test_a_newer_opset_brings_newer_forms():
    model = parse(SOFTMAX, opset=11, ir_version=6, k=(3,))
    after = optimized(model, opset=18).model
    assert (left(model), left(model, opset=18)) == (2, 0)
    assert (after.opset_import[0].version, after.ir_version) == (18, 8)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)


def test_weights_that_an_old_format_lists_as_inputs_stay_constants():
    model = parse(SOFTMAX.replace(" x)", " x, float[3] k)", 1), opset=8, ir_version=3, k=(3,))
    assert [info.name for info in optimized(model, opset=13).model.graph.input] == ["x"]


@pytest.mark.parametrize("external", [False, True])
def test_the_weights_of_a_file_come_through(tmp_path, external):
    text = "(float[n,300] x) => (float[n,70] y) { t = Transpose(k) y = MatMul(x, t) }"
    model, path = parse(text, opset=11, k=(70, 300)), tmp_path / "model.onnx"
    expected = optimized(model, opset=18).model
    onnx.save(model, path, save_as_external_data=external)
    optimize(path, opset=18).save(tmp_path / "raised.onnx")
    (want,), (got,) = (m.graph.initializer for m in (expected, onnx.load(tmp_path / "raised.onnx")))
    assert got.raw_data == want.raw_data


def test_raising_the_opset_is_a_change_even_if_no_transpose_goes():
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }", opset=13)
    assert [optimize(model, opset=opset).report.changed for opset in (13, 14)] == [False, True]


@pytest.mark.parametrize("opset", [17, 999, "19", True])
def test_an_opset_out_of_reach_is_refused(opset):
    with pytest.raises(OptionError, match="between the model's, 18, and"):
        optimize(parse(SOFTMAX, k=(3,)), opset=opset)


@pytest.mark.parametrize(("axis", "flattens"), [(2, 0), (1, 1)])
def test_a_softmax_over_the_last_axis_stays_whole_though_onnx_misses_its_rank(axis, flattens):
    model = parse(
        f"""(float[n,12] x) => (float[n,3,4] y) {{ s = Shape(x) b = Gather(s, first)
        all = Concat <axis = 0> (b, rest) r = Reshape(x, all) y = Softmax <axis = {axis}> (r) }}""",
        opset=11,
        first=integers(0),
        rest=integers(3, 4),
    )
    assert ops(optimized(model, opset=18).model)["Flatten"] == flattens


@pytest.mark.parametrize(("scale", "converts"), [(0.6, False), (0.5, True), (1.5, True)])
def test_a_resize_that_would_round_the_other_way_is_refused(scale, converts):
    text = "(float[2,3,4,10] x) => (float[2,3,4,?] y) { y = Resize(x, scales) }"
    model = parse(text, opset=10, scales=np.float32([1, 1, 1, scale]))
    if converts:
        assert optimized(model, opset=13).model.opset_import[0].version == 13
    else:
        with pytest.raises(OptionError, match="other pixels"):
            optimize(model, opset=13)


def test_an_opset_at_which_onnxruntime_lacks_an_op_is_refused():
    model = parse("(float[2,3,4,5] x) => (float[2,3,1,1] y) { y = GlobalLpPool(x) }", opset=13)
    assert optimized(model, opset=18).report.changed
    with pytest.raises(OptionError, match="GlobalLpPool"):
        optimize(model, opset=22)


def test_a_flattened_softmax_still_takes_an_empty_tensor():
    model = parse("(float[3,n] x) => (float[3,n] y) { y = Softmax <axis = 0> (x) }", opset=12)
    assert ops(optimized(model, ({"n": 2}, {"n": 0}), opset=18).model)["Flatten"] == 1


def test_an_input_that_is_an_output_too_keeps_its_declaration():
    model = parse("(float[n,3] x) => (float[?,?] x, float[n,3] y) { y = Relu(x) }", opset=17)
    raised = optimize(model, opset=18).model.graph
    assert (raised.input, raised.output) == (model.graph.input, model.graph.output)


CONSTANTS = """scales = Constant <value = float[4] {1, 1, 1.5, 2}> ()
    picks = Constant <value = int64[1,1,1,2] {3, 0}> ()"""
OLD_FORMS = [
    (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 1.5, 2.0]> (x)'),
    (9, "y = Upsample(x, scales)"),
    (9, "y = Slice <starts = [1], ends = [3], axes = [3]> (x)"),
    (9, "y, i = TopK <k = 2> (x)"),
    (
        9,
        "u = Slice <starts = [0,0,0,0], ends = [1,1,1,2]> (x) y = Scatter <axis = 3> (x, picks, u)",
    ),
    (10, 'y = Resize <mode = "linear"> (x, scales)'),
    (10, "y = Clip <max = 0.5> (x)"),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 3.0> (x)"),
    (10, "y, unread = Dropout <ratio = 0.2> (x)"),
    (11, "y = Hardmax(x)"),
    (11, "y = LogSoftmax <axis = -2> (x)"),
    (
        11,
        "a = ReduceSum<axes=[1]>(x) b = Squeeze<axes=[1]>(a) y = ReduceMax<axes=[2]>(b)",
    ),
    (13, 'y, z = Split <axis = 2> (x, "")'),
]


@pytest.mark.parametrize(("opset", "nodes"), OLD_FORMS)
@pytest.mark.parametrize("place", ["graph", "body", "function"])
def test_an_op_whose_form_has_changed_gives_the_same_results(opset, nodes, place):
    nodes = f"{CONSTANTS} {nodes}" if opset > 8 else nodes
    text = {
        "graph": f"{{ {nodes} }}",
        "body": f"""{{ before = Softmax(x) y = If(c) <
            then_branch = first () => (float[] p) {{ {nodes.replace("y", "p")} }},
            else_branch = second () => (float[] q) {{ {nodes.replace("y", "q")} }}> }}""",
        "function": f"""{{ y = my.F(x) }}
            <domain: "my", opset_import: ["" : {opset}]> F (x) => (y) {{ {nodes} }}""",
    }[place]
    model = parse(f"(float[n,3,4,5] x, bool c) => (float[?,?,?] y) {text}", opset, 8, ', "my" : 1')
    if "ReduceMax" not in nodes:
        model.graph.output[0].type.tensor_type.shape.dim.add()
    after = optimized(model, opset=18).model
    assert {owner.opset_import[0].version for owner in (after, *after.functions)} == {18}


QUANTIZED = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)"


@pytest.mark.parametrize(
    ("own", "last", "nodes", "message"),
    [
        (18, 20, "y = GroupNormalization <num_groups = 2> (x, two, two)", "each channel"),
        (7, 9, "d, y = Dropout(x)", "its mask"),
        (10, 11, "d, m = Dropout(x) y = Where(m, d, x)", "its mask"),
        (9, 10, "h = Cast <to = 10> (x) c = Clip <min = 0.0> (h) y = Cast <to = 1> (c)", "float32"),
        (11, 12, "y = Softmax(x)", "empty tensor"),
        (13, 20, f"{QUANTIZED} y = MaxPool <kernel_shape = [1]> (d)", "optimizer fails"),
        (16, 18, "d = Cast <to = 11> (x) e = LeakyRelu(d) y = Cast <to = 1> (e)", "float64"),
        (15, 21, "y = Bernoulli(x)", "no kernel"),
        (
            8,
            8,
            """y = Scan <num_scan_inputs = 1,
            body = each (float[t] e) => (float[t] o) { o = Neg(e) }> ("", x)""",
            "batch axis",
        ),
    ],
)
def test_the_first_opset_that_would_break_a_node_is_refused(own, last, nodes, message):
    weights = {"two": (2,), "step": np.float32(0.1), "zero": np.int8(3)}
    model = parse(f"(float[n,6,t] x) => (float[n,6,t] y) {{ {nodes} }}", own, **weights)
    assert optimize(model, opset=last).model.opset_import[0].version == last
    with pytest.raises(OptionError, match=f"to opset {last + 1}: .*{message}"):
        optimize(model, opset=last + 1)


def test_a_whole_quantized_group_can_be_raised():
    model = parse(
        f"""(float[2,3,4] x) => (int8[2,3,4] y) {{ {QUANTIZED}
        p = MaxPool <kernel_shape = [1]> (d) y = QuantizeLinear(p, step, zero) }}""",
        13,
        step=np.float32(0.1),
        zero=np.int8(3),
    )
    assert optimized(model, opset=21).report.changed


def test_an_attribute_that_a_caller_sets_is_refused():
    model = parse(
        """(float[2,3,4] x) => (float[2,3,4] y) { y = my.F <along = 1> (x) }
        <domain: "my", opset_import: ["" : 11]>
        F <along> (x) => (y) { y = Softmax <axis: int = @along> (x) }""",
        opset=11,
        imports=', "my" : 1',
    )
    with pytest.raises(OptionError, match="depends on its caller"):
        optimize(model, opset=13)


@pytest.mark.skipif(RUNTIME_VERSION != (1, 32), reason="the table is that of onnxruntime 1.32")
def test_the_table_names_every_kernel_that_onnxruntime_loses():
    ranges = {}
    for kernel in get_all_opkernel_def():
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", ""):
            ranges.setdefault(kernel.op_name, set()).add(kernel.version_range)
    lost = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        since, known = schema.since_version, ranges.get(schema.name, ())
        had_one = any(first < since <= NEWEST_LOADED for first, _ in known)
        has_one = any(first == since or first < since <= last < 999 for first, last in known)
        if had_one and not (has_one or schema.deprecated or schema.domain):
            lost[schema.name] = since
    assert lost | {"Bernoulli": 22, "Swish": 25} == WITHOUT_KERNEL_FROM  # these are functions


def test_doc_strings_and_metadata_are_kept():
    model = parse(
        """(float[2,3] x, bool c) => (float[2,3] y) <float[2,3] a> { a = Mul(x, k)
        b = Softmax <axis = 0> (a) y = If(c) <
        then_branch = first () => (float[2,3] p) <float[1] j = {2}> { p = Mul(b, j) },
        else_branch = second () => (float[2,3] q) { q = Clip <min = 0.3> (b) }> }""",
        opset=10,
        ir_version=10,
        k=(3,),
    )

    def parts(model):
        graph = model.graph
        first, second = (each.g for each in graph.node[-1].attribute)
        softmax = next(node for node in graph.node if node.op_type == "Softmax")
        tensors = *graph.initializer, *first.initializer, *graph.input, *graph.value_info
        return model, graph, first, softmax, second.node[-1], *tensors

    for index, part in enumerate(parts(model)):
        part.doc_string = f"part {index}"
        helper.set_metadata_props(part, {"index": str(index)})
    model.graph.node[1].attribute[0].doc_string = "over the batch"
    after = optimized(model, opset=18).model
    for old, new in zip(parts(model), parts(after), strict=True):
        assert (new.doc_string, new.metadata_props) == (old.doc_string, old.metadata_props)
    assert parts(after)[3].attribute[0].doc_string == "over the batch"
