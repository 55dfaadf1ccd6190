"""What `explain` says of attention and of quantized layers, and that its fixes can be pasted."""

import shlex

import numpy as np
import pytest

import layoutopt
from layoutopt.cli.main import main
from models import MICROSOFT, codes, integers, needs_attention, parse
from patterns.test_attention import spelled_out


def decoder():
    return parse(
        """(float[n,new,6] x, float[n,all] mask, float[n,2,past,3] cache)
        => (float[n,new,6] y, float[n,2,all,3] present) {
        p = MatMul(x, w) r = Reshape(p, heads) q = Transpose <perm = [0, 2, 1, 3]> (r)
        present = Concat <axis = 2> (cache, q)
        ["keys"] k = Transpose <perm = [0, 1, 3, 2]> (present) ["scores"] raw = MatMul(q, k)
        bias = Unsqueeze(mask, middle) masked = Add(raw, bias) shares = Softmax(masked)
        o = MatMul(shares, present) back = Transpose <perm = [0, 2, 1, 3]> (o)
        merged = Reshape(back, tokens) y = MatMul(merged, w) }""",
        w=(6, 6),
        heads=integers(0, 0, 2, 3),
        tokens=integers(0, 0, 6),
        middle=integers(1, 2),
    )


def test_the_product_that_holds_the_keys_is_named():
    model = parse(
        """(float[2,3,5,4] q, float[2,3,7,4] k) => (float[2,3,5,7] y)
        { t = Transpose <perm = [0, 1, 3, 2]> (k) ["scores"] y = MatMul(q, t) }"""
    )
    for keywords in ({}, {"rewrite_ops": True}):
        (left,) = layoutopt.explain(model, **keywords).transposes
        assert (left.after.op, left.after.name) == ("MatMul", "scores")


@needs_attention
def test_each_fix_for_a_decoder_passes_the_check_and_keeps_its_promise(tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    left = layoutopt.explain(path).transposes
    fixes = [fix for each in left for fix in each.fixes]
    assert any("--dim new=1 " in fix for fix in fixes)
    for fix in set(fixes):
        limit = str(len(left) - fixes.count(fix))
        flags = ["--dry-run", "-q", "--check", "--max-transposes", limit, *shlex.split(fix)]
        assert main([str(path), *flags]) == 0, fix


@needs_attention
@pytest.mark.parametrize(("opset", "left"), [(11, [("--rewrite-ops", "--opset 23")] * 2), (18, [])])
def test_a_newer_opset_frees_an_old_softmax(opset, left):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y)
        { a = TO_LAST (x) b = Softmax <axis = 3> (a) y = TO_FIRST (b) }""",
        opset=opset,
    )
    explanation = layoutopt.explain(model)
    assert [each.fixes for each in explanation.transposes] == left


@needs_attention
def test_attention_that_waits_for_the_opset_is_tried_with_it():
    flags = [each.flags for each in layoutopt.explain(spelled_out(opset=17)).trials]
    assert "--rewrite-ops --opset 23" in flags
    assert "--opset 23" not in flags


@pytest.mark.parametrize("rewrite_ops", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        "q = QuantizeLinear(a, s) d = DequantizeLinear(q, s) b = LayerNormalization(d, gain)",
        "w = DequantizeLinear <axis = 0, block_size = 16> (k, blocks) b = MatMul(a, w)",
        "b = com.microsoft.DynamicQuantizeMatMul(a, k, s)",
        "b = com.microsoft.MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (a, nibbles, m)",
    ],
    ids=["a group", "a blocked weight", "dynamic", "four bits"],
)
def test_it_says_when_quantization_is_what_blocks_a_rewrite(layer, rewrite_ops):
    model = parse(
        f"(float[2,32,4,5] x) => (float[2,?,4,5] y) {{ a = TO_LAST (x) {layer} y = TO_FIRST (b) }}",
        opset=21,
        ir_version=10,
        imports=MICROSOFT,
        s=np.float32(0.1),
        gain=(32,),
        k=codes(32, 6),
        blocks=(2, 6),
        nibbles=codes(6, 2, 8, dtype=np.uint8),
        m=(12,),
    )
    one, other = layoutopt.explain(model, rewrite_ops=rewrite_ops).transposes
    assert all("quantized" in each.before.reason + each.after.reason for each in (one, other))


def test_a_quantized_layer_that_a_rewrite_would_free_is_not_blamed_on_quantization():
    model = parse(
        """(float[2,7,4,5] x) => (float[2,6,4,5] y) { a = TO_LAST (x) q = QuantizeLinear(a, s)
        d = DequantizeLinear(q, s) w = DequantizeLinear(k, s) b = MatMul(d, w)
        y = TO_FIRST (b) }""",
        s=np.float32(0.1),
        k=codes(7, 6),
    )
    for each in layoutopt.explain(model).transposes:
        assert "--rewrite-ops" in each.fixes
        assert "quantized" not in each.before.reason + each.after.reason


@pytest.mark.parametrize("layer", ["com.microsoft.Inverse(a)", "my.Lookup(a, ids)"])
def test_elementwise_is_not_offered_for_an_op_that_is_known_not_to_be(layer):
    model = parse(
        f"""(float[2,3,4,5] x, int64[7] ids) => (float[2,3,4,5] y)
        {{ a = TO_LAST (x) b = {layer} y = TO_FIRST (b) }}""",
        imports=f'{MICROSOFT}, "my" : 1',
    )
    assert "--elementwise" not in str(layoutopt.explain(model))
