"""`explain` says why attention or a norm was not fused."""

import layoutopt
from layoutopt.cli.main import main
from models import needs_attention, target_file
from patterns.test_attention import spelled_out
from tools.explain.models import build

NORM = """m{i} = ReduceMean <axes = [-1]> ({x}) d{i} = Sub({x}, m{i}) q{i} = Mul(d{i}, d{i})
    v{i} = ReduceMean <axes = [-1]> (q{i}) e{i} = Add(v{i}, eps) s{i} = Sqrt(e{i})
    {y} = Div(d{i}, s{i})"""


def two_norms():
    body = f"{NORM.format(i=1, x='x', y='a')} b = Relu(a) {NORM.format(i=2, x='b', y='y')}"
    return build(f"g (float[n,5,7] x) => (float[n,5,7] y) {{ {body} }}", opset=17, eps=())


def test_alike_near_misses_share_a_line(tmp_path):
    target = target_file(tmp_path, "rewrites = ['fuse-norm']")
    explanation = layoutopt.explain(two_norms(), target=target)
    reason = "its input has dynamic dims"
    line = f"not rewritten: fuse-norm at Sqrt 's1' and 1 more: {reason}"
    assert line in str(explanation).splitlines()
    assert explanation.to_dict()["near_misses"] == [
        {"kind": "fuse-norm", "op": "Sqrt", "reason": reason, "nodes": ["s1", "s2"]}
    ]


def test_flags_that_remove_the_reason_remove_the_line(tmp_path):
    target = target_file(tmp_path, "rewrites = ['fuse-norm']")
    assert not layoutopt.explain(two_norms(), target=target, dim={"n": 2}).near_misses


def test_a_rewrite_that_nothing_could_use_is_not_mentioned():
    assert not layoutopt.explain(two_norms()).near_misses


@needs_attention
def test_a_rewrite_that_a_trial_could_use_is_mentioned():
    model = spelled_out(opset=17)
    (miss,) = layoutopt.explain(model).near_misses
    assert (miss.kind, miss.reason) == ("attention", "the opset is 17, and attention needs 23")
    assert not layoutopt.explain(model, opset=23, rewrite_ops=True).near_misses


def test_the_html_report_has_the_line(tmp_path):
    path, page = tmp_path / "model.onnx", tmp_path / "report.html"
    path.write_bytes(two_norms().SerializeToString())
    target = str(target_file(tmp_path, "rewrites = ['fuse-norm']"))
    assert main([str(path), "--dry-run", "-q", "--target", target, "--report", str(page)]) == 0
    assert "and 1 more: its input has dynamic dims</li>" in page.read_text(encoding="utf-8")
