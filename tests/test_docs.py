"""The docs are true: their examples run, their links resolve, and generated pages are current."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import numpy as np
import onnx
import onnxruntime
import pytest

import layoutopt
from interface import decoders
from layoutopt.cli.main import main
from layoutopt.target.loader import builtin_names
from layoutopt.target.model import Refusal, Target
from models import integers, ops, optimized, parse

ROOT = Path(__file__).parents[1]
EXPORTS = ROOT / "fixtures" / "exports"
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/results.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HAS_ATTENTION = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 24)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def decoder():
    """One attention layer with two heads and a cache, as exporters decompose it."""
    text = """(
        float[batch,seq,8] tokens, float[batch,total] mask,
        float[batch,2,past,4] past_key, float[batch,2,past,4] past_value
    ) => (float[batch,seq,8] y, float[batch,2,all,4] keys, float[batch,2,all,4] values) {"""
    for name in "qkv":
        text += f"""
            {name}_flat = MatMul (tokens, w{name})
            {name}_split = Reshape ({name}_flat, heads)
            {name} = Transpose <perm = [0, 2, 1, 3]> ({name}_split)"""
    text += """
        keys = Concat <axis = 2> (past_key, k)
        values = Concat <axis = 2> (past_value, v)
        columns = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul (q, columns)
        bias = Unsqueeze (mask, middle)
        masked = Add (scores, bias)
        weights = Softmax (masked)
        mixed = MatMul (weights, values)
        joined = Transpose <perm = [0, 2, 1, 3]> (mixed)
        y = Reshape (joined, flat)
    }"""
    shapes = {"heads": [0, 0, 2, 4], "flat": [0, 0, 8], "middle": [1, 2]}
    sizes = {name: np.array(entries, np.int64) for name, entries in shapes.items()}
    return parse(text, wq=(8, 8), wk=(8, 8), wv=(8, 8), **sizes)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    for folder in ("exported", "batches"):
        Path(folder).mkdir()
    for path in ("model.onnx", "exported/model.onnx"):
        shutil.copy(EXPORTS / "tf2onnx_raw.onnx", path)
    layoutopt.optimize("model.onnx").save("model.opt.onnx")
    shutil.copy(EXPORTS / "torchscript_dynamic.onnx", "net.onnx")
    onnx.save(decoder(), "decoder.onnx")
    np.save("batches/0.npy", np.random.default_rng(0).random((2, 12, 20, 3), np.float32))
    Path("cost.sh").write_text('#!/bin/sh\nwc -c < "$1"\n')
    Path("cost.sh").chmod(0o755)


def run_command(line):
    words = shlex.split(line, comments=True)[1:]
    if "--opset" in words and not HAS_ATTENTION:
        words.remove("--check")
    if "--budget" in words:
        words[words.index("--budget") + 1] = "1"
    assert main(words) == 0, line


def run_examples(text, capsys):
    """Runs the layoutopt commands, and the Python whose imports are installed. Counts them."""
    count, names = 0, {}
    for language, block in FENCED.findall(text):
        imports = re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE)
        if language == "python" and all(map(find_spec, imports)):
            exec(block, names)
            count += 1
        elif language == "toml":
            Path("my_npu.toml").write_text(block)
        elif language == "console":
            command, *shown = block.splitlines()
            capsys.readouterr()
            run_command(command.removeprefix("$ "))
            assert set(shown) <= set(capsys.readouterr().out.splitlines())
        elif language == "sh":
            for line in re.findall(r"^layoutopt .*", block, re.MULTILINE):
                run_command(line)
                count += 1
    return count


def recipe(title):
    return read("docs/recipes.md").split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", ["usage", "targets", "runtimes", "checking", "inspecting"])
def test_the_examples_run(page, readers_folder, capsys):
    assert run_examples(read(f"docs/{page}.md"), capsys) > 2


def test_the_lines_of_the_readme_run(readers_folder, capsys):
    text = read("README.md")
    first = re.search(r"&& (layoutopt .*)", text)[1]
    run_command(first.replace("fixtures/exports", shlex.quote(str(EXPORTS))))
    names = re.findall(r"\| `([a-z-]+)` \|", text)
    assert len(names) > 9
    for name in names:
        run_command(f"layoutopt model.onnx --target {name}")
    assert run_examples(text, capsys)


def test_the_recipe_for_an_npu_quantizes_every_conv(readers_folder, capsys):
    run_examples(recipe("An NPU"), capsys)
    nodes = onnx.load("net.int8.onnx").graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    operands = {name for node in nodes if node.op_type == "Conv" for name in node.input}
    assert operands and operands <= dequantized


@pytest.mark.parametrize(
    ("title", "target"),
    [("TFLite through onnx2tf", "tflite"), ("The browser with WebGPU", "webgpu")],
)
def test_a_recipe_leaves_its_target_one_transpose_at_most(title, target, readers_folder, capsys):
    run_examples(recipe(title), capsys)
    paths = "net.onnx", f"net.{target}.onnx"
    before, after = (layoutopt.count_transposes(path, target) for path in paths)
    assert after <= min(before, 1)


def test_the_recipe_for_a_phone_leaves_nothing_to_its_cpu(readers_folder, capsys):
    text = """(float[n,50,64] tokens) => (float[n,4,50,50] scores) {
        fused = MatMul (tokens, w)
        parted = Reshape (fused, heads)
        stacked = Transpose <perm = [2, 0, 3, 1, 4]> (parted)
        q = Gather (stacked, first)
        k = Gather (stacked, second)
        columns = Transpose <perm = [0, 1, 3, 2]> (k)
        scores = MatMul (q, columns)
    }"""
    indexes = {"first": np.int64(0), "second": np.int64(1), "heads": integers(0, 50, 2, 4, 16)}
    onnx.save(parse(text, w=(64, 128), **indexes), "encoder.onnx")
    run_examples(recipe("A transformer on a phone's GPU"), capsys)
    report = layoutopt.optimize("encoder.gpu.onnx", target="litert-gpu").report
    assert not report.changed
    assert not report.target.off_accelerator


def test_the_recipe_for_a_decoder(readers_folder, capsys, monkeypatch):
    exported = decoders.decoder()
    exported.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.INT64
    exported.graph.input.insert(2, exported.graph.input[0])
    exported.graph.input[2].name = "position_ids"
    for node in exported.graph.node:
        node.input[:] = ["ones" if name == "mask" else name for name in node.input]
    exported.graph.node.insert(0, onnx.helper.make_node("Cast", ["mask"], ["ones"], to=1))
    Path("smol").mkdir()
    onnx.save(exported, "smol/model.onnx")
    text = recipe("A decoder with a KV cache")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    run_examples(text, capsys)
    if find_spec("openvino"):
        (loop,), old, new = re.findall(r"```python(.*?)```", text, re.DOTALL), {}, {}
        exec(loop.replace("model.opt.onnx", "model.onnx"), old)
        exec(loop, new)
        assert new["tokens"] == old["tokens"]
        assert np.allclose(new["caches"][0], old["caches"][0].swapaxes(2, 3), atol=1e-4)
    assert layoutopt.count_transposes("decoder.onnx") == 5
    assert layoutopt.count_transposes("step.onnx") == 0
    dims = [d for i in onnx.load("fixed.onnx").graph.input for d in i.type.tensor_type.shape.dim]
    assert all(dim.dim_value for dim in dims)
    fused = ops(onnx.load("fused.onnx"))
    assert (fused["Attention"], fused["Transpose"]) == (1, 0)


def test_the_recipes_for_exporters(readers_folder, capsys):
    if not run_examples(recipe("Exporters and simplifiers"), capsys):
        pytest.skip("neither TensorFlow nor torch is installed")
    assert ops(onnx.load("net.opt.onnx"))["Conv"] == 1


def apply_diffs(text, root):
    """Each hunk names its file, and what it replaces must stand there exactly once."""
    diffs = "".join(block for language, block in FENCED.findall(text) if language == "diff")
    for hunk in re.split(r"^--- ", diffs, flags=re.MULTILINE)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        path = root / name.strip()
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        source = path.read_text(encoding="utf-8") if path.exists() else ""
        assert source.count(old) == 1, f"CONTRIBUTING.md no longer fits {name}"
        path.write_text(source.replace(old, new), encoding="utf-8")


def test_the_worked_examples_for_contributors(tmp_path):
    for folder in ("src", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    text = read("CONTRIBUTING.md")
    apply_diffs(text, tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *re.findall(r"^pytest (\S+\.py)$", text, re.MULTILINE)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "src")},
        capture_output=True,
        text=True,
    )
    assert "4 passed" in done.stdout, done.stdout


def test_the_generated_pages_are_current():
    pages = run_path(str(ROOT / "docs" / "make_pages.py"))["pages"]()
    assert pages
    stale = [path.name for path, text in pages.items() if read(path) != text]
    assert not stale, "run docs/make_pages.py"


def test_every_built_in_target_and_key_is_described():
    described = set(re.findall(r"`\[?([\w-]+)\]?`", read("docs/targets.md")))
    keys = [each.name for each in (*fields(Target), *fields(Refusal))]
    assert not {*builtin_names(), *keys} - described


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_resolve(page):
    text, broken = FENCED.sub("", read(page)), []
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", re.sub(r"`.*?`", "", text)):
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    paths = re.findall(r"\b(?:benchmarks|docs|fixtures|src|tests)/[\w/.]*[\w/]", read(page))
    made = re.findall(r"^--- (.*)", read(page), re.MULTILINE)
    assert not broken + [path for path in paths if path not in made and not (ROOT / path).exists()]


def test_the_code_points_at_pages_that_exist():
    files = (path for top in ("src", "tests", "benchmarks") for path in ROOT.glob(f"{top}/**/*.py"))
    named = {name for path in files for name in re.findall(r"\bdocs/\w+\.\w+", read(path))}
    assert "docs/targets.md" in named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_the_worked_example_of_the_architecture():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    text = re.search(r"```onnx\nexample (.*?)```", page, re.DOTALL)[1]
    result = optimized(parse(text, w1=(3, 3, 1, 1), w2=(5, 3, 1, 1)))
    assert (result.report.before.transposes, result.report.after.transposes) == (3, 1)
    (add,) = (node for node in result.model.graph.node if node.op_type == "Add")
    assert list(add.input) == ["a", "x_first"]
