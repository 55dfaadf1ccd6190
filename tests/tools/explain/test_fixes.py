"""The fixes that `explain` offers are those that work."""

import shlex

import pytest

import layoutopt
from layoutopt.cli.main import main
from models import target_file
from tools.explain.models import TO_FIRST, TO_LAST, between_pools, build, pooled
from tools.explain.test_causes import EXPORTS


def fixes(model, **keywords):
    """Each Transpose's fixes, but for the named targets, whose gains follow from their rates."""
    left = layoutopt.explain(model, **keywords).transposes
    return [tuple(fix for fix in each.fixes if "--target" not in fix) for each in left]


def test_the_offered_flags_work_on_the_command_line(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(pooled().SerializeToString())
    assert fixes(path) == [("--channels-first x y",)] * 2
    command = [str(path), "--dry-run", "--max-transposes", "0"]
    assert main(command) == 1
    assert main([*command, *shlex.split(fixes(path)[0][0])]) == 0


def test_tensors_that_must_turn_together_are_named_together():
    model = build(f"""g (float[2,5,7,3] a, float[2,5,7,3] b) => (float[2,3,5,7] y) {{
        sum = Add(a, b)
        t = {TO_FIRST}(sum)
        y = MaxPool <kernel_shape = [1, 1]> (t) }}""")
    assert fixes(model) == [("--channels-first a b",)]


def test_an_input_behind_a_pin_is_offered_only_with_the_flag_that_frees_the_pin():
    text = f"""g (float[2,5,7,3] x) => (float[2,3,5,7] y) {{
        n = LayerNormalization(x, w)
        t = {TO_FIRST}(n)
        y = MaxPool <kernel_shape = [1, 1]> (t) }}"""
    assert fixes(build(text, w=(3,))) == [()]
    assert fixes(build(text, w=(3,)), rewrite_ops=True) == [("--channels-first x",)]


def test_channels_last():
    text = f"""g (float[2,3,5,7] x) => (float[2,3,5,7] y) {{
        t = {TO_LAST}(x)
        n = LayerNormalization(t, w)
        back = {TO_FIRST}(n)
        y = MaxPool <kernel_shape = [1, 1]> (back) }}"""
    assert fixes(build(text, w=(3,))) == [("--channels-last x",), ()]


def test_a_fix_goes_only_to_the_transposes_that_it_removes():
    model = between_pools("n = LayerNormalization(a, w)\n b = Relu(n)", w=(3,))
    other = build("""g (float[4,6] u) => (int64[2,?] v) {
        turned = Transpose(u)
        v = NonZero(turned) }""")
    for field in ("node", "input", "output"):
        getattr(model.graph, field).extend(getattr(other.graph, field))
    assert fixes(model) == [(), (), ("--permute u:1,0",)]


def test_a_transpose_that_only_shrinks_is_removed_in_part():
    text = f"""g (float[2,3,5,7] x) => (int64[4,?] y) {{
        pool = MaxPool <kernel_shape = [1, 1]> (x)
        t = {TO_LAST}(pool)
        held = Neg(t)
        small = ReduceMax <axes = [2]> (held)
        y = NonZero(small) }}"""
    model = build(text, 17)
    plain, freed = (layoutopt.optimize(model, exclude=names).report for names in ("held", ()))
    assert plain.after.transposes == freed.after.transposes == 1
    assert freed.after.bytes_transposed < plain.after.bytes_transposed
    explanation = layoutopt.explain(model, exclude="held")
    assert explanation.transposes[0].fixes == ()
    assert "without --exclude" in [trial.flags for trial in explanation.trials]
    assert "without --exclude, in part" in str(explanation)


def test_a_moved_transpose_is_told_from_one_that_goes():
    model = build(f"""g (float[2,3,5,7] x, float[2,3,5,7] u) => (int64[4,?] y, float[2,3,5,7] v) {{
        pool = MaxPool <kernel_shape = [1, 1]> (x)
        moves = {TO_LAST}(pool)
        kept = Relu(moves)
        axes = Constant <value_ints = [0]> ()
        small = ReduceMax(kept, axes)
        y = NonZero(small)
        other = MaxPool <kernel_shape = [1, 1]> (u)
        goes = {TO_LAST}(other)
        held = Relu(goes)
        also = {TO_FIRST}(held)
        v = MaxPool <kernel_shape = [1, 1]> (also) }}""")
    explanation = layoutopt.explain(model, exclude_op="Relu")
    assert {each.name: each.fixes for each in explanation.transposes} == {
        "moves": (),
        "goes": ("without --exclude-op",),
        "also": ("without --exclude-op",),
    }


@pytest.mark.parametrize(
    ("keywords", "fix"),
    [
        ({"exclude": "b"}, "without --exclude"),
        ({"include": ["a", "back"]}, "without --include"),
        ({"keep": iter(["b"])}, "without --keep"),
    ],
)
def test_the_callers_own_limit_is_lifted(keywords, fix):
    found = fixes(between_pools("b = Add(a, a)"), **keywords)
    assert found
    assert set(found) == {(fix,)}


def test_a_skipped_rewrite_is_lifted():
    model = between_pools("b = LayerNormalization(a, w)", w=(3,))
    found = fixes(model, rewrite_ops=True, skip_rewrite="layer-norm")
    assert found == [("without --skip-rewrite",)] * 2


def test_an_overridable_initializer():
    model = build(
        """g (float[4,6] x, float[6,4] w) => (float[4,6] y) {
        t = Transpose(w)
        y = Add(x, t) }""",
        w=(6, 4),
    )
    (left,) = layoutopt.explain(model).transposes
    assert "override" in left.before.reason
    assert left.fixes[0] == "--freeze-initializers"


def test_a_fixed_shape_that_the_model_can_take():
    model = build(f"""g (float[2,3,h,w] x) => (float[2,3,5,7] y) {{
        t = {TO_LAST}(x)
        shape = Constant <value_ints = [2, 1024, 3]> ()
        flat = Reshape(t, shape)
        y = Transpose <perm = [0, 2, 1]> (flat) }}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    tried = [trial.flags for trial in layoutopt.explain(model).trials]
    assert "--input-shape x:2,3,32,32" in tried


def test_a_fixed_shape():
    model = build("""g (float[n,6] x) => (int64[2,?] y) {
        t = Transpose(x)
        y = NonZero(t) }""")
    assert "--input-shape x:1,6" in fixes(model)[0]


def test_a_custom_op():
    explanation = layoutopt.explain(between_pools("b = my.Odd(a)"))
    assert [each.fixes for each in explanation.transposes] == [("--elementwise my.Odd",)] * 2
    assert "--elementwise my.Odd, if that op works element by element" in str(explanation)


def test_custom_ops_in_a_row_are_named_together():
    model = between_pools("c = my.Odd(a)\n b = my.Even(c)")
    assert fixes(model) == [("--elementwise my.Odd --elementwise my.Even",)] * 2


def test_the_named_targets_come_first_and_the_blunt_flags_are_never_offered():
    model = between_pools("b = LayerNormalization(a, w)", w=(3,))
    assert layoutopt.optimize(model, rewrite_ops=True).report.after.transposes == 0
    explanation = layoutopt.explain(model)
    tried = [trial.flags for trial in explanation.trials]
    assert tried[0] == "--target onnxruntime"
    assert not any(flag in explanation.text(in_full=True) for flag in ("--rewrite-ops", "fewest"))
    assert "--target" not in str(layoutopt.explain(model, target="portable"))


def test_a_target_with_rates_gives_the_gain_in_time(tmp_path):
    rates = "[rates]\ntranspose_byte = 10\nlayer = 1000"
    target = target_file(tmp_path, f'format_version = 2\nobjective = "cost"\n{rates}')
    (trial,) = layoutopt.explain(pooled(), target=target).trials
    assert trial.pays
    assert 0 < trial.expected_time < 0.5
    assert f"an estimated {trial.expected_time:.1%} of the cost" in str(trial)


def test_advice_does_not_undo_the_fix_that_it_gave():
    assert fixes(pooled(), channels_first="x") == [("--channels-first y",)]


def test_a_fix_that_brings_in_a_new_transpose_says_how_many_it_leaves():
    model = build(f"""g (float[2,3,5,7] x, float[2,3,5,7] u) => (int64[4,?] y) {{
        a = {TO_LAST}(x)
        b = {TO_LAST}(u)
        held = Add(a, b)
        y = NonZero(held) }}""")
    explanation = layoutopt.explain(model, exclude="held")
    assert layoutopt.optimize(model).report.after.transposes == 1
    assert len(explanation.transposes) == 2
    for each in explanation.transposes:
        assert "without --exclude" not in each.fixes
        assert [(x.flags, x.transposes) for x in each.partial_fixes] == [("without --exclude", 1)]
    assert "without --exclude: 1 Transpose left, moving 840 B" in str(explanation)


def test_two_transposes_of_one_tensor_are_told_apart_by_their_readers():
    model = build(
        f"""g (float[2,3,5,7] x) => (int64[4,?] y, float[2,3,5,7] z) {{
        pool = MaxPool <kernel_shape = [1, 1]> (x)
        goes = {TO_LAST}(pool)
        n = Mul(goes, w)
        back = {TO_FIRST}(n)
        z = MaxPool <kernel_shape = [1, 1]> (back)
        stays = Transpose <perm = [0, 3, 1, 2]> (pool)
        y = NonZero(stays) }}""",
        w=(3,),
    )
    left, fix = layoutopt.explain(model, exclude="n").transposes, "without --exclude"
    assert {x.name: fix in x.fixes for x in left} == {"goes": True, "back": True, "stays": False}


def test_sizes_are_not_pinned_once_every_transpose_has_a_fix():
    model = between_pools("b = my.Odd(a)")
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = "n"
    explanation = layoutopt.explain(model)
    assert [each.fixes for each in explanation.transposes] == [("--elementwise my.Odd",)] * 2
    assert "--input-shape" not in explanation.text(in_full=True)


def test_many_inputs_turn_in_one_trial():
    names = "abcde"
    inputs, outputs = (
        ", ".join(f"float[{dims}] {name}{suffix}" for name in names)
        for dims, suffix in (("2,5,7,3", ""), ("2,3,5,7", "y"))
    )
    body = " ".join(
        f"{x}t = {TO_FIRST}({x}) {x}y = MaxPool <kernel_shape = [1, 1]> ({x}t)" for x in names
    )
    assert (
        fixes(build(f"g ({inputs}) => ({outputs}) {{ {body} }}"))
        == [("--channels-first a b c d e",)] * 5
    )


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_the_fixes_for_real_exports_keep_their_promise(path):
    explanation = layoutopt.explain(path)
    whole = [flags for each in explanation.transposes for flags in each.fixes]
    for trial in explanation.trials:
        if "--target" not in trial.flags:
            assert whole.count(trial.flags) <= max(
                len(explanation.transposes) - trial.transposes, 0
            )
        if trial.pays:
            limit = ["--max-transposes", str(trial.transposes)]
            assert main([str(path), "--dry-run", "-q", *limit, *shlex.split(trial.flags)]) == 0
