import io
import os
import pickle
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from files.samples import PLACES, copy_model, info, model_of, run, sandwich, store
from layoutopt.errors import ModelError
from layoutopt.files.load import load
from layoutopt.files.stubs import filled


def refusal(source, **keywords):
    with pytest.raises(ModelError) as caught:
        load(source, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def zipped(member):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member, "x")
    return buffer.getvalue()


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("place", PLACES)
def test_lazy_loading_leaves_weights_out_of_the_proto_and_loses_nothing(tmp_path, place):
    path = store(sandwich(place), tmp_path / "m.onnx")
    loaded = load(path, lazy=True)
    assert loaded.proto.ByteSize() < 1000
    path.unlink()
    assert filled(loaded) == sandwich(place)


@pytest.mark.parametrize("form", ["protobuf", "textproto", "json", "onnxtxt"])
@pytest.mark.parametrize("name", ["MODEL.ONNX", "no extension", "模型 é.json"])
def test_the_form_is_told_from_the_content(tmp_path, form, name):
    onnx.save(sandwich(), tmp_path / name, format=form)
    np.testing.assert_allclose(run(load(tmp_path / name).proto), run(sandwich()), atol=1e-4)


def test_text_may_start_with_a_byte_order_mark_and_comments(tmp_path):
    text = '\ufeff# a note\n<ir_version: 9, opset_import: ["": 18]> g (float x) => (float x) {}'
    (tmp_path / "m").write_bytes(text.encode())
    assert load(tmp_path / "m").proto.graph.name == "g"


def test_a_producer_name_is_not_taken_for_a_magic_number(tmp_path):
    model = sandwich()
    model.producer_name = "ORTModule"
    assert load(store(model, tmp_path / "m.onnx")).proto == model


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (b"\x1c\0\0\0TFL3" + bytes(30), "TFLite"),
        (b"\x08\0\0\0TFL3" + bytes(30), "TFLite"),
        (b"\x14\0\0\0ORTM" + bytes(30), ".ort"),
        (zipped("archive/data.pkl"), "PyTorch"),
        (zipped("metadata.json"), "Keras"),
        (pickle.dumps({}, protocol=2), "PyTorch"),
        (b'\x08\x01\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"<!DOCTYPE html>\n<html>", "web page"),
        (b"Dear reader, hello.", "not an ONNX model"),
        (b'{"architectures": []}', "not an ONNX model"),
        (b"{}", "no graph"),
        (b"<ir_version: 9> g (float x) => (", "not an ONNX model"),
        (sandwich().SerializeToString()[:7000], "truncated"),
        (sandwich().SerializeToString()[:-6], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_by_name(tmp_path, data, cause, lazy):
    (tmp_path / "m.onnx").write_bytes(data)
    assert cause in refusal(tmp_path / "m.onnx", lazy=lazy).removeprefix(f"cannot use {tmp_path}")


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "gone.onnx")
    assert "directory" in refusal(tmp_path)


def test_nesting_past_the_limit_of_protobuf_is_refused(tmp_path):
    data = onnx.GraphProto(doc_string="x" * 5000).SerializeToString()
    for tag in b"\x32\x2a\x0a" * 2000 + b"\x3a":  # attribute.g, node.attribute, graph.node
        size = len(data)
        data = bytes([tag, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data
    (tmp_path / "m.onnx").write_bytes(b"\x08\x09" + data)
    assert "nest" in refusal(tmp_path / "m.onnx", lazy=True).rpartition("m.onnx")[2]


@pytest.mark.parametrize("place", PLACES)
def test_a_missing_or_short_data_file_is_refused(tmp_path, place):
    path = store(sandwich(place), tmp_path / "m.onnx", "w.bin")
    os.truncate(tmp_path / "w.bin", 9000)
    assert "w.bin is too short" in refusal(path)
    (tmp_path / "w.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in refusal(path)
    (tmp_path / "w.bin").unlink()
    assert "w.bin is missing" in refusal(path)


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "../in/w.bin", "{}/w.bin"])
def test_a_data_path_may_not_leave_the_folder(tmp_path, location):
    (tmp_path / "in").mkdir()
    path = store(sandwich(), tmp_path / "in" / "m.onnx", "w.bin")
    (tmp_path / "w.bin").write_bytes((tmp_path / "in" / "w.bin").read_bytes())
    assert "leaves the model's folder" in refusal(
        relocate(path, location=location.format(tmp_path))
    )


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"offset": "-4"}, "invalid offset"),
        ({"length": "many"}, "invalid offset"),
        ({"length": "8"}, "holds 8 bytes"),
        ({"location": ""}, "no usable data file"),
        ({"location": "."}, "not a regular file"),
    ],
)
def test_a_bad_reference_to_data_is_refused(tmp_path, entries, cause):
    assert cause in refusal(relocate(store(sandwich(), tmp_path / "m.onnx", "w.bin"), **entries))


def test_links_are_followed_as_in_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    store(sandwich(), blobs / "m.onnx", "m.onnx_data")
    for name, blob in (("m.onnx", "1f"), ("m.onnx_data", "2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    before = (blobs / "1f").read_bytes()
    copy_model(snapshot / "m.onnx", snapshot / "m.onnx")
    np.testing.assert_array_equal(run(snapshot / "m.onnx"), run(sandwich()))
    assert (blobs / "1f").read_bytes() == before


@pytest.mark.parametrize("route", ["proto", "file", "lazy"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [1 << 20, 1 << 20], "raw_data": bytes(4)}, "holds 4 bytes"),
        ({"dims": [1 << 40]}, "holds 0 values"),
        ({"dims": [2000], "raw_data": bytes(8004)}, "holds 8,004 bytes"),
        ({"dims": [2001], "float_data": [1] * 2000}, "holds 2,000 values"),
        ({"dims": [5001], "int64_data": [300] * 5000, "data_type": 7}, "holds 5,000 values"),
        ({"dims": [-1, -1], "raw_data": bytes(4)}, "negative"),
        ({"data_type": 0}, "no element type"),
    ],
)
def test_a_tensor_must_have_the_data_that_it_declares(tmp_path, route, fields, cause):
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    model = model_of([helper.make_node("Constant", [], ["y"], value=tensor)], [], [info("y", None)])
    source = model if route == "proto" else store(model, tmp_path / "m.onnx")
    assert cause in refusal(source, lazy=route == "lazy")


def test_a_weight_in_an_attribute_of_another_type_is_refused(tmp_path):
    model = sandwich("constant")
    model.graph.node[0].attribute[0].type = onnx.AttributeProto.INT
    assert "its type says otherwise" in refusal(store(model, tmp_path / "m.onnx"), lazy=True)


def test_a_function_may_be_defined_only_once():
    model = sandwich("function")
    model.functions.append(model.functions[0])
    assert "'F' is defined twice" in refusal(model)


def test_names_must_be_text_but_a_nodes_doc_string_need_not_be(tmp_path):
    model = sandwich()
    model.graph.node[0].doc_string = "a_note"
    path = tmp_path / "m.onnx"
    path.write_bytes(model.SerializeToString().replace(b"to_last", b"to_l\xffst"))
    assert r"not valid UTF-8: 'to_l\xffst'" in refusal(path)
    path.write_bytes(model.SerializeToString().replace(b"a_note", b"a_n\xf6te"))
    copy_model(path, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes()


def test_stdin_cannot_lead_to_external_data(tmp_path, monkeypatch):
    path = store(sandwich(), tmp_path / "m.onnx", "w.bin")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert "external data" in refusal("-")
