"""The limits that a vendor's manual states: the rank, the axes of an op, and what has no kernel."""

import pytest

import layoutopt
from models import attribute, integers, optimized, parse, target_file, tensors

TOO_HIGH = {
    "windows": parse(
        """(float[2,6,20,7] x) => (float[16,15,7] y) { a = Reshape(x, s)
        b = Transpose <perm = [0, 1, 3, 2, 4, 5]> (a) y = Reshape(b, r) }""",
        s=integers(2, 2, 3, 4, 5, 7),
        r=integers(16, 15, 7),
    ),
    "a move that takes several steps": parse(
        """(float[2,60,6,7] x) => (float[2,3,24,35] y) { a = Reshape(x, s)
        b = Transpose <perm = [0, 1, 4, 2, 5, 3]> (a) y = Reshape(b, r) }""",
        s=integers(2, 3, 4, 5, 6, 7),
        r=integers(2, 3, 24, 35),
    ),
    "a layer": parse(
        """(float[n,12,5,6] x) => (float[n,12,5,6] y) { a = Reshape(x, s)
        b = Softmax <axis = 2> (a) c = Mul(b, k) y = Reshape(c, r) }""",
        s=integers(0, 3, 4, 5, 6),
        r=integers(0, 12, 5, 6),
        k=(3, 4, 1, 1),
    ),
    "a cut into queries and keys": parse(
        """(float[3,5,56] x) => (float[3,4,5,7] q, float[3,4,5,7] k) { a = Reshape(x, s)
        b = Transpose <perm = [2, 0, 3, 1, 4]> (a) q = Gather(b, first) k = Gather(b, second) }""",
        s=integers(3, 5, 2, 4, 7),
        first=integers(0).reshape(()),
        second=integers(1).reshape(()),
    ),
}


@pytest.mark.parametrize("target", [None, "fewest"])
@pytest.mark.parametrize("name", TOO_HIGH)
def test_a_rank_is_lowered(name, target):
    result = optimized(TOO_HIGH[name], max_rank=4, target=target)
    assert max(each.ndim for each in tensors(result.model).values()) <= 4
    assert not result.report.warnings


def test_what_cannot_be_lowered_is_listed(tmp_path):
    model = parse(
        """(float[2,3,4,30] x) => (float[2,3,60] y) { ["split"] a = Reshape(x, s)
        ["pool"] b = MaxPool <kernel_shape = [2, 2, 2]> (a) ["merge"] y = Reshape(b, r) }""",
        s=integers(2, 3, 4, 5, 6),
        r=integers(2, 3, 60),
    )
    (warning,) = optimized(model, max_rank=4).report.warnings
    assert "could not be lowered to rank 4" in warning
    assert "'pool'" in warning
    report = optimized(model, target=target_file(tmp_path, "max_rank = 4")).report
    assert {each.node: each.reason for each in report.target.off_accelerator}["pool"] == (
        "its rank is above 4"
    )


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [("Softmax <axis = 1> (x)", -1), ("Concat <axis = 3> (x, x)", 1)],
)
def test_an_op_moves_to_an_axis_that_it_may_use(tmp_path, layer, allowed):
    op = layer.split()[0]
    model = parse(f"(float[2,3,4,5] x) => (float[?,?,?,?] y) {{ y = {layer} }}")
    result = optimized(model, target=target_file(tmp_path, f"axes.{op} = [{allowed}]"))
    (node,) = (node for node in result.model.graph.node if node.op_type == op)
    rank = tensors(result.model)[node.output[0]].ndim
    assert attribute(result.model, op, "axis") % rank == allowed % rank
    assert not result.report.target.off_accelerator


def test_an_op_is_not_moved_off_the_axes_that_it_may_use(tmp_path):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y)
        { a = TO_LAST (x) b = Softmax(a) y = TO_FIRST (b) }"""
    )
    assert layoutopt.optimize(model).report.after.transposes == 0
    assert optimized(model, target=target_file(tmp_path, "axes.Softmax = [-1]")).model == model


def test_a_perm_that_falls_to_the_cpu_is_not_written(tmp_path):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,5,4,3] y)
        { a = TO_LAST (x) y = Transpose <perm = [0, 2, 1, 3]> (a) }"""
    )
    assert attribute(optimized(model).model, "Transpose", "perm") == [0, 3, 2, 1]
    after = optimized(model, target=target_file(tmp_path, "cpu_perms = [[0, 3, 2, 1]]")).model
    assert [0, 3, 2, 1] not in [each.ints for node in after.graph.node for each in node.attribute]


def test_the_report_lists_what_leaves_the_accelerator(tmp_path):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,4,5,3] y) { ["erf"] a = Erf(x)
        ["held"] b = Softmax <axis = 1> (a) ["turn"] c = TO_LAST (b)
        ["folded"] e = Neg(k) y = Mul(c, e) }""",
        k=(3,),
    )
    text = "cpu_ops = ['Erf', 'Neg']\ncpu_perms = [[0, 2, 3, 1]]\naxes.Softmax = [-1]"
    report = optimized(model, target=target_file(tmp_path, text), exclude=["held", "turn"]).report
    lines = [line.split("; ") for line in report.notes() if line.startswith("off")]
    assert [reason for reason, _ in lines] == [
        "off the accelerator: Erf 'erf': the target has no kernel for it",
        "off the accelerator: Softmax 'held': it works along other axes than [-1]",
        "off the accelerator: Transpose 'turn': its perm is [0, 2, 3, 1]",
    ]
    assert all("before exporting" in advice for _, advice in lines)


def test_layers_between_kernels_of_too_high_a_rank_are_not_wrapped_in_reshapes():
    model = parse(
        """(float[2,3,4,5,6] x) => (float[2,3,2,3,4] y)
        { a = Conv(x, k) b = Mul(a, a) y = Conv(b, k) }""",
        k=(3, 3, 2, 2, 2),
    )
    assert optimized(model, max_rank=4).model == model


@pytest.mark.parametrize("target", ["qnn", "tflite", "webgpu"])
@pytest.mark.parametrize("shape", ["2,3,4,5,6", "2,4,5,6,1"])
def test_a_kernel_past_the_limit_keeps_its_quantized_group(shape, target):
    model = parse(
        f"""(float[{shape}] x) => (float[?,?,?,?,?] y) <float s = {{0.1}}, uint8 z = {{3}}> {{
        a = Transpose <perm = [0, 4, 1, 2, 3]> (x)
        b = QuantizeLinear(a, s, z) c = DequantizeLinear(b, s, z) d = GlobalAveragePool(c)
        e = QuantizeLinear(d, s, z) f = DequantizeLinear(e, s, z)
        y = Transpose <perm = [0, 2, 3, 4, 1]> (f) }}"""
    )
    nodes = optimized(model, target=target, max_rank=4).model.graph.node
    steps = [
        str([*node.attribute[0].ints]) if node.op_type == "Transpose" else node.op_type
        for node in nodes
    ]
    # Only the Transposes that cancel the consumer's own may lie in the group.
    text = " ".join(steps).replace("[0, 3, 1, 2] Global", "Global")
    text = text.replace("Pool [0, 2, 3, 1]", "Pool")
    assert "DequantizeLinear GlobalAveragePool QuantizeLinear" in text
