"""What `explain` says of attention and of quantized layers, and that its fixes can be pasted."""

import shlex

import numpy as np
import pytest

import layoutopt
from interface.decoders import decoder, merged
from layoutopt.cli.main import main
from models import MICROSOFT, codes, needs_attention, parse
from patterns.test_attention import spelled_out


def test_the_product_that_holds_the_keys_is_named():
    model = parse(
        """(float[2,3,5,4] q, float[2,3,7,4] k) => (float[2,3,5,7] y)
        { t = Transpose <perm = [0, 1, 3, 2]> (k) ["scores"] y = MatMul(q, t) }"""
    )
    for keywords in ({}, {"rewrite_ops": True}):
        (left,) = layoutopt.explain(model, **keywords).transposes
        assert (left.after.op, left.after.name) == ("MatMul", "scores")


def test_each_fix_for_a_decoder_passes_the_check_and_keeps_its_promise(tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    offered = [trial for trial in layoutopt.explain(path).trials if trial.pays]
    assert {"--cache-layout auto", "--dim batch=1 --dim seq=1"} <= {x.flags for x in offered}
    for trial in offered:
        assert not any(word in trial.flags for word in ("past", "total", "--permute"))
        limit = ["--max-transposes", str(trial.transposes)]
        assert (
            main([str(path), "--dry-run", "-q", "--check", *limit, *shlex.split(trial.flags)]) == 0
        )


def test_all_layers_share_their_entries():
    few, many = (layoutopt.explain(decoder(layers), target="portable") for layers in (2, 8))
    assert len(many.transposes) == 4 * len(few.transposes)
    assert len(many.groups) == len(few.groups)


def test_patterns_in_a_branch_say_why_they_were_not_replaced():
    (miss,) = layoutopt.explain(merged(decoder(1)), distinct_dims=False).near_misses
    assert (miss.kind, miss.reason) == ("attention", "the opset is 18, and attention needs 23")
    assert len(miss.nodes) == 2


@needs_attention
@pytest.mark.parametrize(("opset", "left"), [(11, [("--opset 23",)] * 2), (18, [])])
def test_a_newer_opset_frees_an_old_softmax(opset, left):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y)
        { a = TO_LAST (x) b = Softmax <axis = 3> (a) y = TO_FIRST (b) }""",
        opset=opset,
    )
    explanation = layoutopt.explain(model, target="portable")
    assert [each.fixes for each in explanation.transposes] == left


@needs_attention
def test_attention_that_waits_for_the_opset_is_tried_with_it():
    for rewrite_ops in (False, True):
        trials = layoutopt.explain(spelled_out(opset=17), rewrite_ops=rewrite_ops).trials
        assert ("--opset 23" in [each.flags for each in trials]) == rewrite_ops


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
    assert layoutopt.optimize(model, rewrite_ops=True).report.after.transposes == 0
    for each in layoutopt.explain(model).transposes:
        assert "quantized" not in each.before.reason + each.after.reason


@pytest.mark.parametrize("layer", ["com.microsoft.Inverse(a)", "my.Lookup(a, ids)"])
def test_elementwise_is_not_offered_for_an_op_that_is_known_not_to_be(layer):
    model = parse(
        f"""(float[2,3,4,5] x, int64[7] ids) => (float[2,3,4,5] y)
        {{ a = TO_LAST (x) b = {layer} y = TO_FIRST (b) }}""",
        imports=f'{MICROSOFT}, "my" : 1',
    )
    assert "--elementwise" not in str(layoutopt.explain(model))
