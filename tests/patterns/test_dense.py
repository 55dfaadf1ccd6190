"""Dense layers whose weights take over a reordering, and the heads of detectors."""

import numpy as np
import pytest

from models import integers, left, ops, optimized, parse, signed, target_file


@pytest.mark.parametrize(
    ("dense", "shape"), [("MatMul", (137, 9)), ("Gemm <transB = 1>", (9, 137))]
)
def test_flattened_features_are_joined_as_they_were_written(dense, shape):
    model = parse(
        f"""(float[n,3,4,5] p, float[n,7] extra, float[n,5,2,7] q) => (float[n,9] y) {{
        a = TO_LAST (p) b = Flatten(a) c = TO_LAST (q) d = Flatten(c)
        joined = Concat <axis = 1> (b, extra, d) y = {dense} (joined, k) }}""",
        k=signed(*shape),
    )
    assert left(model) == 0


def test_activations_do_not_hide_the_joined_features():
    model = parse(
        """(float[n,3,4,5] p, float[n,7] extra) => (float[n,9] y) {
        a = TO_LAST (p) b = LeakyRelu <alpha = 0.3> (a) c = Flatten(b) d = Clip(c, "", top)
        joined = Concat <axis = 1> (extra, d) e = Tanh(joined) y = MatMul(e, k) }""",
        k=signed(67, 9),
        top=np.float32(0.7),
    )
    assert left(model) == 0


CUTS = {
    "heads outermost": """r = Reshape(p, packed) t = HEADS (r)
        q, k, v = Split <axis = 3, num_outputs = 3> (t)""",
    "split": """a, b, c = Split <axis = 2, num_outputs = 3> (p)
        ra = Reshape(a, heads) q = HEADS (ra) rb = Reshape(b, heads) k = HEADS (rb)
        rc = Reshape(c, heads) v = HEADS (rc)""",
    "gather": """r = Reshape(p, parts) t = Transpose <perm = [2, 0, 3, 1, 4]> (r)
        i = Constant <value_int = 0> () j = Constant <value_int = 1> ()
        l = Constant <value_int = -1> () q = Gather(t, i) k = Gather(t, j) v = Gather(t, l)""",
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_fused_projection_does_as_well_as_three(cut):
    model = parse(
        f"""(float[1,5,7] x) => (float[1,4,5,6] y) {{ m = MatMul(x, w) p = Add(m, bias) {CUTS[cut]}
        kt = Transpose <perm = [0, 1, 3, 2]> (k) scores = MatMul(q, kt)
        shares = Softmax(scores) y = MatMul(shares, v) }}""".replace(
            "HEADS", "Transpose <perm = [0, 2, 1, 3]>"
        ),
        w=signed(7, 72),
        bias=signed(72),
        heads=integers(1, 5, 4, 6),
        packed=integers(1, 5, 4, 18),
        parts=integers(1, 5, 3, 4, 6),
    )
    report = optimized(model, rewrite_ops=True).report
    assert report.after.transposes == 0
    assert "split-projection" in {each.kind for each in report.rewritten}
    assert left(model, rewrite_ops=True, skip_rewrite="split-projection") > 0


def test_a_bias_joins_its_matmul_for_a_target_that_asks(tmp_path):
    model = parse(
        "(float[2,5,3] x) => (float[2,5,7] y) { a = MatMul(x, k) y = Add(c, a) }", k=(3, 7), c=(7,)
    )
    target = target_file(tmp_path, "rewrites = ['fuse-bias']")
    assert ops(optimized(model, target=target).model) == {"Reshape": 2, "Gemm": 1}
    assert optimized(model, target=target, skip_rewrite="fuse-bias").model == model
    assert optimized(model, rewrite_ops=True).model == model
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[1].dim_value = 64
    assert optimized(model, target=target).model == model


def test_a_box_head_with_bins_needs_no_transpose():
    model = parse(
        """(float[1,64,21] x) => (float[1,4,21] y) { sides = Reshape(x, s)
        bins = Transpose <perm = [0, 2, 1, 3]> (sides) shares = Softmax <axis = 1> (bins)
        mean = Conv(shares, k) y = Reshape(mean, r) }""",
        s=integers(1, 4, 16, 21),
        r=integers(1, 4, 21),
        k=signed(1, 16, 1, 1),
    )
    assert left(model) == 0


def test_three_heads_with_anchors_share_one_transpose():
    grids, lines, weights = [(8, 12), (4, 6), (2, 5)], [], {"rows": integers(1, -1, 7)}
    for i, grid in enumerate(grids):
        weights |= {f"k{i}": (21, 9, 1, 1), f"s{i}": integers(1, 3, 7, *grid)}
        lines.append(
            f"""a{i} = Conv(x{i}, k{i}) b{i} = Reshape(a{i}, s{i})
            c{i} = Transpose <perm = [0, 1, 3, 4, 2]> (b{i}) d{i} = Reshape(c{i}, rows)"""
        )
    inputs = ", ".join(f"float[1,9,{h},{w}] x{i}" for i, (h, w) in enumerate(grids))
    body = f"{' '.join(lines)} y = Concat <axis = 1> (d0, d1, d2)"
    assert left(parse(f"({inputs}) => (float[1,390,7] y) {{ {body} }}", **weights)) == 1


def test_a_conv_absorbs_the_blocks_of_a_signal():
    model = parse(
        """(float[n,3,28] x) => (float[n,5,3] y) { a = Reshape(x, s)
        b = Transpose <perm = [0, 1, 3, 2]> (a) c = Reshape(b, r)
        y = Conv <strides = [2], pads = [1, 0]> (c, k) }""",
        s=integers(0, 3, 7, 4),
        r=integers(0, 12, 7),
        k=signed(5, 12, 3),
    )
    assert ops(optimized(model, rewrite_ops=True).model) == {"Conv": 1}


@pytest.mark.parametrize(("groups", "splits"), [(1, 0), (2, 1)])
def test_convs_write_the_parts_of_their_joined_channels_apart(groups, splits):
    text = f"""(float[n,3,4,5] x) => (float[n,4,40] boxes, float[n,2,40] scores) {{
        a = Conv (x, w, bias)
        b = Conv <group = {groups}> (a, second)
        gate = Sigmoid (b)
        c = Mul (b, gate)
        d = Conv (x, other, bias)
        near = Reshape (c, flat)
        far = Reshape (d, flat)
        all = Concat <axis = 2> (near, far)
        boxes, scores = Split <axis = 1> (all, parts)
    }}"""
    weights = {"w": (6, 3, 1, 1), "other": (6, 3, 1, 1), "second": (6, 6 // groups, 1, 1)}
    shapes = {"flat": integers(0, 6, 20), "parts": integers(4, 2)}
    model = parse(text, bias=(6,), **weights, **shapes)
    assert ops(optimized(model, target="rknn").model)["Split"] == splits
