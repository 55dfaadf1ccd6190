import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import numpy_helper

import layoutopt
from files.samples import (
    PLACES,
    copy_model,
    info,
    model_of,
    run,
    sandwich,
    snapshot,
    store,
    with_first_weight_flipped,
)
from layoutopt.errors import ModelError
from layoutopt.files import atomic
from layoutopt.files import save as saving
from layoutopt.files.load import load
from layoutopt.files.save import save
from layoutopt.files.stubs import filled


@pytest.fixture
def external(tmp_path):
    return store(sandwich(), tmp_path / "m.onnx", "m.onnx.data")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("location", [None, "w.bin"])
def test_optimizing_a_file_gives_what_optimizing_the_proto_does(tmp_path, place, location):
    path, out = store(sandwich(place), tmp_path / "m.onnx", location), tmp_path / "out.onnx"
    result = layoutopt.optimize(path)
    result.save(out)
    assert layoutopt.count_transposes(out) == 0
    assert_array_equal(run(out), run(sandwich(place)))
    assert_array_equal(run(result.model), run(out))
    if location:
        weights_moved = 2 if place == "initializer" else 1  # a small nested one is made anew
        assert (tmp_path / "out.onnx.data").stat().st_size >= weights_moved * 1560 * 4
    else:
        assert out.read_bytes() == layoutopt.optimize(sandwich(place)).model.SerializeToString()


@pytest.mark.parametrize("place", PLACES)
def test_a_proto_is_written_as_protobuf_would(tmp_path, place):
    model = sandwich(place)
    for tensor in model.graph.initializer:
        tensor.doc_string = "kept"
        tensor.metadata_props.add(key="also", value="kept")
    copy_model(model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == model.SerializeToString()


@pytest.mark.parametrize("name", ["out.json", "out.TXTPB", "out.onnxtxt"])
@pytest.mark.parametrize("location", [None, "w.bin"])
def test_the_extension_chooses_the_form(tmp_path, name, location):
    model = sandwich()
    for tensor in model.graph.initializer:  # which any version of onnx prints exactly
        tensor.raw_data = (numpy_helper.to_array(tensor).round() + 0.5).tobytes()
    copy_model(store(model, tmp_path / "m.onnx", location), tmp_path / name)
    assert (tmp_path / name).read_bytes().isascii()
    assert_array_equal(run(filled(load(tmp_path / name))), run(model))


def test_a_text_form_that_would_lose_numbers_is_refused(tmp_path):
    model = sandwich()
    with_payload = np.full(1560, 0x7FC01234, np.uint32)  # NaNs, whose payload text cannot spell
    model.graph.initializer[0].raw_data = with_payload.tobytes()
    with pytest.raises(ModelError, match="exactly"):
        copy_model(model, tmp_path / "out.onnxtxt")
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("from_file", [False, True])
def test_a_model_past_the_limit_gets_a_data_file(tmp_path, monkeypatch, place, from_file):
    monkeypatch.setattr(saving, "MAX_MODEL_BYTES", 5000)
    source = store(sandwich(place), tmp_path / "m.onnx") if from_file else sandwich(place)
    assert copy_model(source, tmp_path / "out.onnx") == tmp_path / "out.onnx.data"
    assert_array_equal(run(tmp_path / "out.onnx"), run(sandwich(place)))
    with pytest.raises(ModelError, match="past 2 GB"):
        copy_model(source, "-")


def test_external_data_that_was_not_loaded_cannot_be_saved(tmp_path, external):
    before = snapshot(tmp_path)
    result = layoutopt.optimize(onnx.load(external, load_external_data=False))
    with pytest.raises(ModelError, match="pass the model's path"):
        result.save(tmp_path / "out.onnx")
    assert snapshot(tmp_path) == before


def test_tensors_that_share_their_bytes_still_do(tmp_path, external):
    model = onnx.load(external, load_external_data=False)
    first, second = model.graph.initializer
    second.external_data[1].value = first.external_data[1].value
    external.write_bytes(model.SerializeToString())
    assert copy_model(external, tmp_path / "out.onnx").stat().st_size == 1560 * 4
    assert_array_equal(run(tmp_path / "out.onnx"), run(external))


def test_unchanged_external_weights_are_never_held(tmp_path):
    weight = numpy_helper.from_array(np.zeros(8 << 20, np.float32), "w")
    path = store(model_of([], [], [info("w", None)], [weight]), tmp_path / "m.onnx", "w.bin")
    tracemalloc.start()
    copy_model(path, tmp_path / "out.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20  # a quarter of the weight


def test_saving_again_gives_the_same_files_whatever_was_there(tmp_path, external):
    copy_model(external, tmp_path / "out.onnx")
    first = snapshot(tmp_path)
    save(with_first_weight_flipped(external), tmp_path / "out.onnx")
    assert snapshot(tmp_path).keys() == first.keys()
    assert snapshot(tmp_path) != first
    copy_model(external, tmp_path / "out.onnx")
    assert snapshot(tmp_path) == first
    copy_model(tmp_path / "out.onnx", tmp_path / "out.onnx")
    assert snapshot(tmp_path) == first


def test_in_place_keeps_the_first_data_file_and_piles_up_no_others(tmp_path, external):
    original = snapshot(tmp_path)["m.onnx.data"]
    for _ in range(3):
        draft = with_first_weight_flipped(external)
        want = run(filled(draft))
        save(draft, external)
        assert_array_equal(run(external), want)
        assert_array_equal(run(filled(draft)), want)  # though its data file may be gone by now
        assert len(snapshot(tmp_path)) == 3
    assert snapshot(tmp_path)["m.onnx.data"] == original


@pytest.mark.parametrize("in_place", [False, True])
def test_data_that_a_copy_of_the_old_output_uses_is_left_alone(tmp_path, external, in_place):
    out = external if in_place else tmp_path / "out.onnx"
    save(with_first_weight_flipped(external), out)
    want = run(shutil.copy(out, tmp_path / "backup.bak"))
    save(with_first_weight_flipped(external if in_place else sandwich_file(tmp_path)), out)
    assert_array_equal(run(tmp_path / "backup.bak"), want)
    assert not np.array_equal(run(out), want)


def sandwich_file(folder):
    return store(sandwich(seed=1), folder / "other.onnx", "other.bin")


def test_the_inputs_data_is_never_the_output(tmp_path, external):
    renamed = external.rename(tmp_path / "old.onnx")
    before = snapshot(tmp_path)
    with pytest.raises(ModelError, match="data file of the input"):
        copy_model(renamed, tmp_path / "m.onnx.data")
    save(with_first_weight_flipped(renamed), external)
    assert before.items() <= snapshot(tmp_path).items()


def test_a_data_file_that_changed_meanwhile_is_not_trusted(tmp_path, external):
    draft = load(external)
    with open(tmp_path / "m.onnx.data", "ab") as file:
        file.write(b"more")
    with pytest.raises(ModelError, match="has changed"):
        save(draft, tmp_path / "out.onnx")
    assert len(snapshot(tmp_path)) == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_whole_model_is_on_disk_between_any_two_steps(tmp_path, external, monkeypatch, in_place):
    out = external if in_place else tmp_path / "out.onnx"
    copy_model(external, out)
    draft = with_first_weight_flipped(external)
    either, seen = [run(out).tobytes(), run(filled(draft)).tobytes()], []

    def watched(step):
        def call(*args, **keywords):
            step(*args, **keywords)
            model = filled(load(out))
            seen.append(either.index(run(model).tobytes()))

        return call

    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    save(draft, out)
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}


def test_what_a_killed_run_left_is_removed_but_not_a_live_runs_file(tmp_path, external):
    before = snapshot(tmp_path)
    script = (
        "import os, sys; from files.samples import *; os.replace = lambda *_: os._exit(9); "
        "save(with_first_weight_flipped(sys.argv[1]), sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", script, external], cwd=Path(__file__).parents[1])
    assert killed.returncode == 9
    assert before.items() < snapshot(tmp_path).items()
    with atomic.Staged(external) as live:
        copy_model(external, external)
        assert list(tmp_path.glob(".*")) == [live.path]


@pytest.mark.parametrize("location", [None, "w.bin"])
def test_a_write_that_fails_midway_changes_nothing(tmp_path, location):
    resource = pytest.importorskip("resource")
    path = store(sandwich(), tmp_path / "m.onnx", location)
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"cannot write .* too large"):
            copy_model(path, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named():
    with pytest.raises(ModelError, match="the disk is full"):
        copy_model(sandwich(), "/dev/full")


def test_a_destination_that_cannot_work_is_named(tmp_path, monkeypatch):
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "no" / "m.onnx", "does not exist")):
        with pytest.raises(ModelError, match=cause):
            copy_model(sandwich(), path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # modes do not bind root
    with pytest.raises(ModelError, match="is read-only"):
        copy_model(sandwich(), tmp_path / "m.onnx")


def test_modes_follow_the_umask_or_the_file_that_is_replaced(tmp_path, external):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("out*")}

    umask = os.umask(0o027)
    try:
        copy_model(external, tmp_path / "out.onnx")
    finally:
        os.umask(umask)
    assert modes() == {0o640}
    (tmp_path / "out.onnx").chmod(0o600)
    save(with_first_weight_flipped(external), tmp_path / "out.onnx")
    assert modes() == {0o600}


def test_an_output_that_is_a_link_is_written_through(tmp_path):
    (tmp_path / "latest.onnx").symlink_to("v2.onnx")
    copy_model(sandwich(), tmp_path / "latest.onnx")
    assert (tmp_path / "latest.onnx").is_symlink()
    assert onnx.load(tmp_path / "v2.onnx") == sandwich()
