"""Both sides of a cache are found, and change their layout together."""

import json
from pathlib import Path

import numpy as np
import pytest

import layoutopt
from interface.decoders import decoder, generated, merged
from layoutopt import OptionError, RunError, optimize
from layoutopt.cli.main import main
from layoutopt.files.load import load
from layoutopt.interface.caches import find_caches, perms_as_read
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.loader import load_target
from models import MICROSOFT, integers, parse, run, signed

KEYS = {f"{side}.{layer}.key" for side in ("past", "present") for layer in (0, 1)}
SWAP = (0, 1, 3, 2)


def caches(model):
    return [tuple(cache) for cache in find_caches(import_model(load(model)))]


def perms(result):
    return {change.name: change.perm for change in result.report.interface}


def assert_generates_alike(old, new):
    want, got = generated(old), generated(new)
    assert len(set(want.argmax(-1))) > 1
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert (got.argmax(-1) == want.argmax(-1)).all()


@pytest.mark.parametrize("wrap", [lambda model: model, merged], ids=["plain", "merged"])
def test_the_graph_pairs_caches_whatever_their_names_say(wrap):
    model = wrap(decoder(1, ("past_a", "past_b", "present_b", "present_a")))
    assert caches(model) == [("past_a", "present_b", 2), ("past_b", "present_a", 2)]


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        (
            "(float[5,n,3] x, float[1,n,4] a) => (float[1,n,4] b) { y, b = GRU(x, w, w, , , a) }",
            None,
        ),
        (
            """(float[n,3,t] x, float[n,3,4] a) => (float[n,3,4] b)
            { j = Concat <axis = 2> (a, x) b = Slice(j, start, end, two) }""",
            None,
        ),
        (
            """(float[n,3] x, float[n,4] a) => (float[n,4] b, float[n,3] y)
            { p = MatMul(x, w) s = Add(p, a) b = Tanh(s) y = Relu(x) }""",
            None,
        ),
        (
            """(float[n,t,6] x, float[n,2,p,3] a) => (float[n,t,6] y, float[n,2,q,3] b)
            { y, b = com.microsoft.GroupQueryAttention(x, x, x, a) }""",
            2,
        ),
    ],
    ids=["recurrent op", "streaming window", "cell by hand", "fused attention"],
)
def test_a_state_is_found_without_a_telling_name(text, axis):
    bounds = {"start": integers(-4), "end": integers(2**40), "two": integers(2)}
    assert caches(parse(text, imports=MICROSOFT, w=(3, 4), **bounds)) == [("a", "b", axis)]


def test_names_pair_what_the_graph_does_not_join():
    text = """(float[n,2,s,3] x, float[n,2,s,3] "past_key_values.0.encoder.key")
        => (float[n,2,s,3] "present.0.encoder.key") { "present.0.encoder.key" = Relu(x) }"""
    assert caches(parse(text)) == [("past_key_values.0.encoder.key", "present.0.encoder.key", None)]


@pytest.mark.parametrize(
    "text",
    [
        "(float[2,3] a, float[2,4] b) => (float[2,7] y) { y = Concat <axis = 1> (a, b) }",
        "(float[2,3] a, float[2,3] b) => (float[2,3] y, float[2,3] z) { y = Add(a, b) z = Neg(y) }",
        "(float[2,3] a, float[4,5] b) => (float[2,3] y, float[4,5] z) { y = Neg(a) z = Neg(b) }",
        "(float[3] a, float[2,3] b_in) => (float[2,3] b_out) { b_out = Add(a, b_in) }",
        "(float[n,3] a) => (float[m,3] y) { y = Concat <axis = 0> (a, a) }",
    ],
    ids=["cannot be fed back", "two images", "two branches", "a residual", "no new data"],
)
def test_other_inputs_are_no_caches(text):
    assert caches(parse(text)) == []


@pytest.mark.parametrize("wrap", [lambda model: model, merged], ids=["plain", "merged"])
def test_auto_stores_keys_as_they_are_read(wrap):
    model = wrap(decoder())
    result = optimize(model, cache_layout="auto")
    assert perms(result) == dict.fromkeys(KEYS, SWAP)
    assert_generates_alike(model, result.model)
    longer = optimize(model, cache_layout="auto", typical={"past": 5000}).report
    assert longer.after.bytes_transposed == result.report.after.bytes_transposed
    assert longer.before.bytes_transposed > 10 * result.report.before.bytes_transposed
    assert optimize(result.model, cache_layout="auto").model == result.model


def test_the_turned_model_takes_an_empty_batch():
    model = decoder()
    feeds = {"ids": np.zeros((0, 1), np.int64), "mask": np.zeros((0, 1), "f")}
    for info, length in zip(model.graph.input[2:], (0, 0, 4, 0)):
        feeds[info.name] = np.zeros((0, 2, length, 5), "f")
    model.graph.initializer[-2].raw_data = integers(0, 0, 2, 5).tobytes()  # a -1 fails on nothing
    for node in model.graph.node:
        if node.output[0] in ("q0b", "q1b"):
            node.input[1] = "queries"
    model.graph.initializer.append(
        parse("() => () {}", queries=integers(0, 0, 6, 5)).graph.initializer[0]
    )
    result = optimize(model, cache_layout="auto")
    assert perms(result) == dict.fromkeys(KEYS, SWAP)
    turned = {name: x.transpose(SWAP) if name in KEYS else x for name, x in feeds.items()}
    want = zip(model.graph.output, run(model, feeds))
    shapes = [x.transpose(SWAP).shape if info.name in KEYS else x.shape for info, x in want]
    assert [x.shape for x in run(result.model, turned)] == shapes


def test_the_report_and_the_record_say_how_to_start():
    result = optimize(decoder(3), cache_layout="auto")
    assert [line for line in result.report.notes() if "is now" in line] == [
        "input 'past.*.key' is now [batch,2,5,past], was [batch,2,past,5]: "
        "feed 'present.*.key' back as it is; start with [batch,2,5,0]"
    ]
    again = optimize(result.model, permute={"past.1.value": (0, 2, 1, 3)}).model
    stored = json.loads({e.key: e.value for e in again.metadata_props}["layoutopt.caches"])
    assert stored["caches"]["past.2.key"] == {
        "output": "present.2.key",
        "empty": ["batch", 2, 5, 0],
    }
    assert stored["caches"]["past.1.value"]["empty"] == ["batch", 0, 2, 5]
    assert (stored["format_version"], len(stored["caches"])) == (1, 4)


def test_the_hint_gives_what_the_flag_does():
    plain, turned = (optimize(decoder(), cache_layout=each).report for each in ("keep", "auto"))
    sizes = (report.rows()[2][2] for report in (turned, plain))
    hint = "with --cache-layout auto, a step would transpose {} instead of {}".format(*sizes)
    assert ([line.split(";")[0] for line in plain.hints], turned.hints) == ([hint], ())


@pytest.mark.parametrize(
    ("between", "turning"),
    [
        ("Mul(t, half)", {"portable", "openvino"}),
        ("Reshape(t, same)", {"portable", "onnxruntime", "openvino"}),
    ],
)
def test_a_runtime_that_reads_keys_as_they_are_keeps_them(between, turning):
    """onnxruntime 1.32 fuses the Transpose past a scaling, and OpenVINO 2026.5 does not."""
    model = parse(
        f"""(float[1,2,1,5] q, float[1,2,p,5] a) => (float[1,2,1,n] y, float[1,2,n,5] b) {{
        b = Concat <axis = 2> (a, q) t = Transpose <perm = [0, 1, 3, 2]> (b)
        u = {between} y = MatMul(q, u) }}""",
        half=np.float32(0.5),
        same=integers(2, 5, -1),
    )
    infer_shapes(imported := import_model(load(model)))
    for target in ("portable", "onnxruntime", "openvino"):
        assert bool(perms_as_read(imported, load_target(target))) == (target in turning)


def test_auto_turns_a_recurrent_state():
    model = parse(
        """(float[2,3,5,7] x, float[2,5,7,3] a) => (float[2,5,7,3] b, float[2,3,5,7] y) {
        t = TO_FIRST (a) c = Conv(t, w) s = Add(c, x) y = Tanh(s) b = TO_LAST (y) }""",
        w=signed(3, 3, 1, 1),
    )
    result = optimize(model, cache_layout="auto")
    assert perms(result) == dict.fromkeys("ab", (0, 3, 1, 2))
    assert result.report.after.transposes == 0
    assert layoutopt.check(model, result.model).steps == 4


@pytest.mark.parametrize(
    ("model", "keywords", "why"),
    [
        (decoder(), {"exclude": "*"}, "no other layout makes a step cheaper"),
        (parse("(float[2,3] x) => (float[3,2] y) { y = Transpose(x) }"), {}, "has no cache"),
    ],
)
def test_auto_says_when_it_changes_nothing(model, keywords, why):
    result = optimize(model, cache_layout="auto", **keywords)
    assert result.model == model
    assert why in result.report.warnings[-1]


@pytest.mark.parametrize("glob", ["*.key", "past.*.key", "present.?.key"])
def test_a_glob_turns_both_sides(glob, tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    assert main([str(path), "-q", "--permute", f"{glob}:0,1,3,2"]) == 0
    assert_generates_alike(decoder(), load(Path(tmp_path, "decoder.opt.onnx")).proto)
    report = optimize(decoder(), permute={glob: SWAP}).report
    assert {change.name for change in report.interface} == KEYS
    assert any("turned too" in line for line in report.warnings) == (glob != "*.key")


def test_sides_that_are_parted_on_purpose_get_a_warning_and_fail_the_check():
    result = optimize(decoder(), permute={"*.key": SWAP, "present.1.key": (0, 1, 2, 3)})
    assert perms(result) == dict.fromkeys(KEYS - {"present.1.key"}, SWAP)
    assert result.report.warnings == ("'present.1.key' can no longer be fed back as it is",)
    with pytest.raises(RunError, match="cannot be fed back"):
        layoutopt.check(decoder(), result.model)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cache_layout": True}, "must be 'keep' or 'auto'"),
        ({"permute": {"future*": SWAP}}, "no input or output 'future"),
        ({"permute": {"*": SWAP}}, "each of its 2 axes"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(OptionError, match=message):
        optimize(decoder(), **keywords)
