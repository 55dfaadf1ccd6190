"""The explanation as text, as JSON and on the command line."""

import json
from itertools import permutations

import layoutopt
from layoutopt.cli.main import main
from target.npu import grouped_block, npu, with_a_flat_output
from tools.explain.models import TO_FIRST, TO_LAST, between_pools, build, pooled


def test_the_text():
    assert str(layoutopt.explain(pooled(), target="portable")).splitlines()[:12] == [
        "The model has 2 Transposes. Optimizing removes none and leaves 2, moving 2.3 KiB.",
        "No combination of the layouts tried has fewer; other flags or tools may do better.",
        "",
        "Each of these fixes was tried:",
        "  --channels-first x y: no Transposes left",
        "",
        "1. Transpose 'first', perm [0,3,1,2], 1.9 KiB",
        "   shape  [2,8,10,3] -> [2,3,8,10]",
        "   from   input 'x': its layout is part of the model's interface",
        "   to     MaxPool 'pool': needs batch and channels first",
        "   fix    --channels-first x y",
        "",
    ]


def test_many_causes_fit_on_a_screen_unless_all_are_asked_for(tmp_path, capsys):
    perms = [list(perm) for perm in permutations(range(4))][1:]
    steps = (f"t{i} = Transpose <perm = {p}> (x) y{i} = NonZero(t{i})" for i, p in enumerate(perms))
    outputs = ", ".join(f"int64[4,?] y{index}" for index in range(len(perms)))
    model = build(f"g (float[2,3,5,7] x) => ({outputs}) {{ {' '.join(steps)} }}")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert main(["explain", str(path)]) == 0
    short = capsys.readouterr().out
    assert len(short.splitlines()) < 40
    assert "Transposes more; --all lists everything" in short
    assert main(["explain", str(path), "--all"]) == 0
    assert capsys.readouterr().out.count(". Transpose 't") == len(perms)


def test_it_counts_what_optimizing_removes():
    explanation = layoutopt.explain(between_pools("b = Relu(a)"))
    assert str(explanation) == "The model has 2 Transposes, and optimizing leaves none."


def test_alike_transposes_are_grouped_and_each_is_listed():
    middle = f"""n = LayerNormalization(a, w)
        t = {TO_FIRST}(n)
        pool = MaxPool <kernel_shape = [1, 1]> (t)
        u = {TO_LAST}(pool)
        b = LayerNormalization(u, w)"""
    explanation = layoutopt.explain(between_pools(middle, w=(3,)))
    groups = {each["name"]: each["group"] for each in explanation.to_dict()["transposes"]}
    assert groups == {"a": 0, "t": 1, "u": 0, "back": 2}
    text = explanation.text(in_full=True)
    assert "Transpose 'a' and 1 alike" in text
    assert all(repr(name) in text for name in groups)


def test_the_argument_is_not_changed_and_progress_is_told():
    model, lines = pooled(), []
    layoutopt.explain(model, progress=lines.append)
    assert model == pooled()
    assert "trying --channels-first x y" in lines


def test_names_cannot_steer_a_terminal():
    model = build("g (float[4,6] x) => (float[6,4] y) { y = Transpose(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2J\nx"
    text = str(layoutopt.explain(model))
    assert "\x1b" not in text
    assert "\\x1b[2J\\nx" in text


def test_the_command(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    path.write_bytes(pooled().SerializeToString())
    assert main(["explain", str(path)]) == 0
    assert capsys.readouterr().out == f"{layoutopt.explain(path)}\n"

    assert main(["explain", str(path), "--json", "--channels-first", "x", "--keep", "nil"]) == 0
    printed = capsys.readouterr()
    data = json.loads(printed.out)
    assert (data["format_version"], data["given"], data["proven"]) == (1, 2, True)
    assert [each["fixes"][-1] for each in data["transposes"]] == ["--channels-first y"]
    assert "'nil'" in printed.err
    assert list(tmp_path.iterdir()) == [path]

    assert main(["explain", str(tmp_path / "missing.onnx")]) == 2


def test_with_a_target_it_tells_the_cancelled_from_the_executed(tmp_path):
    explanation = layoutopt.explain(grouped_block(), target=npu(tmp_path))
    assert (len(explanation.cancelled), explanation.transposes) == (2, ())
    assert explanation.to_dict()["target"]["after"]["transposes"] == 2
    assert str(explanation).splitlines() == [
        "The model has no Transposes. The result has 2, of which the target cancels 2. "
        "That leaves 0.",
        "With those that it adds and moves by itself, npu is expected to execute 2, "
        "and 4 for the model as given.",
        "",
        "off the accelerator: Erf 'erf': the target has no kernel for it; write this step with "
        "other ops before exporting, or run it beside the model",
        "hint: --channels-last x y would give the target the layout of its kernels",
    ]


def test_the_kernel_is_named_and_not_the_transpose_that_is_cancelled_beside_it(tmp_path):
    explanation = layoutopt.explain(with_a_flat_output(), target=npu(tmp_path))
    (left,) = explanation.transposes
    assert str(left.before) == "Conv 'conv': runs channels last on the target"
    assert (left.after.name, left.name in explanation.cancelled) == ("y", False)
