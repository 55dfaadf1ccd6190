import csv
import json
import sys

import numpy as np
import onnx
import pytest

import layoutopt
from layoutopt.cli.main import main
from tools.building import channels_last_model, model_of, run

QUANTIZED = {"s": np.float32(0.5), "z": np.uint8(3)}


def summarize(inputs, nodes, **keywords):
    return layoutopt.summary(model_of(f"({inputs}) => (float[] y) {{ {nodes} }}", **keywords))


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("Conv<strides=[2,1], dilations=[1,2]>", (2, 3, 9, 11), (4, 3, 3, 2)),
        ("Conv<group=3>", (2, 6, 7), (9, 2, 4)),
        ("ConvTranspose<group=2, strides=[2,3]>", (2, 4, 5, 7), (4, 3, 3, 2)),
        ("Gemm<transA=1, transB=1>", (3, 2), (5, 3)),
        ("MatMul", (2, 1, 3, 4), (5, 4, 6)),
        ("MatMul", (4,), (5, 4, 6)),
        ("MatMul", (2, 3, 4), (4,)),
        ('Einsum<equation="...ij,hjk->...hik">', (2, 7, 3, 4), (5, 4, 6)),
        ('Einsum<equation="ij,kj">', (3, 4), (5, 4)),
    ],
)
def test_mult_adds_are_what_a_run_on_ones_adds_up_to(node, x, w):
    text = f"(float{list(x)} x) => (float[] y) {{ y = {node}(x, w) }}"
    model = model_of(text, w=np.ones(w, "f4"))
    y = run(model, {"x": np.ones(x, "f4")})["y"]
    (layer,) = layoutopt.summary(model).layers
    assert (layer.mult_adds, layer.parameters) == (y.sum(), np.prod(w))
    assert (layer.kernel_shape, layer.output_shape) == (w, y.shape)


@pytest.mark.parametrize(
    ("node", "x", "w", "mult_adds", "bias"),
    [
        ("QLinearConv(x, s, z, w, s, z, s, z, b)", [1, 3, 5, 7], (4, 3, 2, 2), 4 * 4 * 6 * 12, 4),
        ("ConvInteger(x, w, z, z)", [1, 3, 5, 7], (4, 3, 2, 2), 4 * 4 * 6 * 12, 0),
        ("QLinearMatMul(x, s, z, w, s, z, s, z)", [2, 3], (3, 4), 24, 0),
        ("MatMulInteger(x, w, z, z)", [2, 3], (3, 4), 24, 0),
        ("com.microsoft.QGemm(x, s, z, w, s, z, b)", [2, 3], (3, 4), 24, 4),
    ],
)
def test_quantized_forms(node, x, w, mult_adds, bias):
    weights = QUANTIZED | {"w": np.ones(w, "u1"), "b": np.ones(4, "i4")}
    totals = summarize(f"uint8{x} x", f"y = {node}", **weights).totals
    assert (totals.mult_adds, totals.parameters) == (mult_adds, np.prod(w) + bias)


def test_a_layer_owns_the_weight_behind_its_dequantizer_but_not_the_scales():
    nodes = "real = DequantizeLinear(w, scales) y = MatMul(x, real)"
    result = summarize("float[2,3] x", nodes, w=np.ones((3, 4), "i1"), scales=(4,))
    assert [layer.parameters for layer in result.layers] == [0, 12]


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("layout", [0, 1])
def test_recurrent_layers_count_every_step(op, gates, layout):
    shapes = {"w": (2, gates * 5, 4), "r": (2, gates * 5, 5), "b": (2, gates * 10)}
    node = f'y = {op}<hidden_size=5, direction="bidirectional", layout={layout}>(x, w, r, b)'
    result = summarize(f"float{[3, 7, 4] if layout else [7, 3, 4]} x", node, **shapes)
    (layer,) = result.layers
    assert layer.mult_adds == 7 * 3 * 2 * gates * 5 * (4 + 5)
    assert (layer.parameters, layer.neurons) == (2 * gates * 5 * (4 + 5 + 2), 7 * 2 * 5)
    assert [(w.role, w.shape) for w in layer.weights] == list(zip("WRB", shapes.values()))
    assert "  R: r" in str(result)


def test_attention_and_a_chain_of_three_operands():
    inputs = "float[2,3,5,4] q, float[2,3,7,4] k, float[2,3,7,6] v"
    attention = summarize(inputs, "y = Attention(q, k, v)", opset=23)
    assert attention.totals.mult_adds == 2 * 3 * 5 * 7 * (4 + 6)
    node = 'y = Einsum<equation="ij,jk,kl->il">(x, a, b)'
    assert summarize("float[2,3] x", node, a=(3, 4), b=(4, 5)).totals.mult_adds == 24 + 40


def test_a_tied_weight_counts_once():
    nodes = "h = Gather(table, x) turned = Transpose(table) y = MatMul(h, turned)"
    result = summarize("int64[2,5] x", nodes, table=(11, 4))
    rows = [(layer.parameters, layer.shared) for layer in result.layers]
    assert rows == [(44, True), (0, False), (0, True)]
    assert (result.totals.parameters, result.transposes, result.bytes_transposed) == (44, 1, 176)
    assert str(result).count("(shared)") == 2


def test_settings_are_not_parameters():
    result = summarize(
        "float[n,3,4,5] x",
        """normal = BatchNormalization(x, scale, bias, mean, variance)
        large = Resize(normal, , scales)
        halved = Mul(large, half)
        flat = Reshape(halved, shape)
        dense = MatMul(flat, w)
        y = Add(dense, b)""",
        **dict.fromkeys(["scale", "bias", "mean", "variance"], (3,)),
        scales=np.array([1, 1, 2, 2], "f4"),
        half=np.float32(0.5),
        shape=np.array([0, -1]),
        w=(240, 1),
        b=(1,),
    )
    assert [layer.parameters for layer in result.layers] == [6, 0, 0, 0, 240, 1]
    assert [layer.neurons for layer in result.layers] == [60, 240, 240, 240, 1, 1]
    assert result.totals.running_statistics == 6


def test_default_inputs_and_constant_nodes_are_weights():
    nodes = "b = Constant<value_floats=[1.0,2.0]>() h = Reshape(x, shape) y = Gemm(h, w, b)"
    inputs = "float[12] x, float[3,2] w, int64[2] shape"
    totals = summarize(inputs, nodes, w=(3, 2), shape=np.array([4, 3])).totals
    assert (totals.layers, totals.parameters, totals.mult_adds) == (2, 8, 24)


def test_dynamic_dims_show_by_name_until_they_are_pinned():
    text = "(float[n,3,h,w] x) => (float[] y) { y = Conv<strides=[2,1]>(x, k) }"
    model = model_of(text, k=(4, 3, 3, 2))
    dynamic = layoutopt.summary(model)
    assert dynamic.layers[0].output_shape[:2] == ("n", 4)
    assert (dynamic.layers[0].neurons, dynamic.totals.mult_adds) == (None, None)
    pinned = layoutopt.summary(model, input_shape={"x": (2, 3, 12, 9)})
    assert pinned.totals.mult_adds == 2 * 4 * 5 * 8 * 18
    sizes = {"n": 2, "h": 12, "w": 9}
    assert eval(dynamic.totals.formulas["mult_adds"], sizes) == pinned.totals.mult_adds
    assert eval(dynamic.layers[0].formulas["neurons"], sizes) == pinned.layers[0].neurons


def test_what_is_unknown_is_not_zero():
    result = summarize("float[1,3,4] x", "h = local.Mystery(x) y = Conv(h, w)", w=(2, 3, 1))
    assert [(layer.mult_adds, layer.neurons) for layer in result.layers] == [(None, None)] * 2
    assert (result.totals.mult_adds, result.totals.parameters) == (None, 6)
    assert ["Mult-adds", "?"] in map(str.split, str(result).splitlines())
    assert result.to_pandas()["mult_adds"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "condition", "trips"),
    [
        ("five, ", "Identity(going)", 5),
        ("five, yes", "Identity(going)", 5),
        (", yes", "Less(next, three)", 3),
        ("five, yes", "Less(next, three)", 3),
        ("five, yes", "Identity(flag)", None),
    ],
)
def test_a_loop_counts_every_trip(arguments, condition, trips):
    result = summarize(
        "float[2,3] x, bool flag",
        f"""y, count, kept = Loop({arguments}, x, zero, w) <body = body
            (int64 i, bool going, float[2,3] h, int64 k, float[3,3] v)
            => (bool more, float[2,3] g, int64 next, float[3,3] same) {{
                g = MatMul(h, v)
                same = Identity(v)
                next = Add(k, one)
                more = {condition}
            }}>""",
        w=(3, 3),
        yes=np.array(True),
        **{name: np.int64(n) for name, n in {"zero": 0, "one": 1, "three": 3, "five": 5}.items()},
    )
    assert (result.totals.mult_adds, result.totals.parameters) == (trips and trips * 18, 9)
    assert result.layers[1].parent == "y"


def test_scan_and_if():
    scan = """y = Scan(x) <num_scan_inputs=1,
        body = body (float[2,3] row) => (float[2,4] out) { out = MatMul(row, w) }>"""
    assert summarize("float[7,2,3] x", scan, w=(3, 4)).totals.mult_adds == 7 * 24
    branch = """y = If(c) <then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { q = Neg(x) }>"""
    assert summarize("float[2,3] x, bool c", branch, w=(3, 3)).totals.mult_adds is None
    for taken in (True, False):
        totals = summarize("float[2,3] x", branch, w=(3, 3), c=np.array(taken)).totals
        assert (totals.mult_adds, totals.parameters) == (18 * taken, 9)


def test_each_call_of_a_function_counts():
    function = '<domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    nodes = "h = local.Dense(x, v) y = local.Dense(h, w)"
    totals = summarize("float[2,3] x", nodes, functions=function, v=(3, 4), w=(4, 5)).totals
    assert (totals.mult_adds, totals.parameters) == (24 + 40, 12 + 20)


def test_selection_limits_the_rows_and_their_totals():
    result = layoutopt.summary(channels_last_model(), include=["c*", "typo"], exclude="?")
    assert ([layer.name for layer in result.layers], result.totals.parameters) == (["conv"], 12)
    assert result.warnings == ("the pattern 'typo' matches no layer",)


def test_two_models_side_by_side():
    model = channels_last_model()
    optimized = layoutopt.optimize(model, channels_first=True).model
    pair = layoutopt.summary(model, optimized, input_shape={"x": (2, 5, 7, 3)})
    assert pair.before.totals.mult_adds == pair.after.totals.mult_adds == 70 * (12 + 8)
    assert ["Transpose", "4", "0", "0", "0", "0", "0"] in map(str.split, str(pair).splitlines())
    assert pair.to_pandas().set_index("op").loc["Conv", "parameters_after"] == 20
    assert '"Transpose",4,0' in pair.to_csv()


def test_names_stay_text():
    model = channels_last_model()
    names = ["=1+1", " @SUM(A1)", "a;-2+3", "\t=1", 'x",=1\n+2', "\x1b[2J"]
    for node, name in zip(model.graph.node, names):
        node.name = name
    result = layoutopt.summary(model)
    cells = [row["name"] for row in csv.DictReader(result.to_csv().splitlines())]
    assert cells[:5] == ["'=1+1", "' @SUM(A1)", "a;'-2+3", r"\t=1", r'x",=1\n+2']
    assert "\x1b" not in str(result)
    assert list(result.to_pandas()["name"][:6]) == names


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(layoutopt.LayoutoptError, match=r"layoutopt\[pandas\]"):
        layoutopt.summary(channels_last_model()).to_pandas()


def test_the_command(tmp_path, monkeypatch, capsys):
    def printed(*words):
        assert main(["summary", *words]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    onnx.save(channels_last_model(), "m.onnx")
    result = layoutopt.summary("m.onnx")
    assert printed("m.onnx") == f"{result}\n"
    assert printed("m.onnx", "--csv") == printed("--csv", "m.onnx") == result.to_csv()
    assert json.loads(printed("m.onnx", "--json", "--csv", "t.csv")) == result.to_dict()
    assert (tmp_path / "t.csv").read_text() == result.to_csv()
    pair = json.loads(printed("m.onnx", "m.onnx", "--json", "--input-shape", "x:1,5,7,3"))
    assert pair["after"]["totals"]["mult_adds"] == 700
    assert main(["summary", "m.onnx", "--csv", "t.txt"]) == 2
    assert onnx.load("m.onnx") == channels_last_model()


def test_the_ones_and_zeros_of_a_group_norm_are_not_parameters():
    nodes = """ones = Constant<value_floats=[1.0,1.0]>() zeros = Constant<value_floats=[0.0,0.0]>()
        h = InstanceNormalization(x, ones, zeros) y = InstanceNormalization(h, scale, bias)"""
    result = summarize("float[1,2,5] x", nodes, scale=np.ones(2, "f4"), bias=np.zeros(2, "f4"))
    assert [layer.parameters for layer in result.layers] == [0, 4]
