import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from files.samples import info, model_of, store
from layoutopt.errors import ModelError
from layoutopt.files import folder, payload
from layoutopt.files.load import load
from layoutopt.files.save import save
from layoutopt.files.stubs import tensor_of
from layoutopt.files.weights import PermutedWeight, SparseWeight, StoredWeight

DTYPES = sorted(helper.get_all_tensor_dtypes() - {TensorProto.STRING})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Makes a small tensor take the paths of a huge one."""
    monkeypatch.setattr(payload, "CHUNK", 999)
    monkeypatch.setattr(folder, "CHUNK", 999)
    monkeypatch.setattr(payload, "_BLOCK", 1001)


@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
@pytest.mark.parametrize("dtype", DTYPES, ids=TensorProto.DataType.Name)
def test_every_type_is_read_and_permuted_bit_for_bit(tmp_path, dtype, storage):
    top = 2 if payload.element_bits(dtype) == 2 else 8
    numbers = np.random.default_rng(dtype).integers(0, top, (3, 71, 83))  # an odd count
    array = numbers.astype(np.float32).astype(helper.tensor_dtype_to_np_dtype(dtype))
    if storage == "typed":
        tensor = helper.make_tensor("w", dtype, array.shape, array.ravel())
    else:
        tensor = numpy_helper.from_array(array, "w")
    want = numpy_helper.to_array(tensor).transpose(2, 0, 1)
    model = model_of([], [], [info("w", None, dtype)], [tensor])
    path = store(model, tmp_path / "m.onnx", "w.bin" if storage == "external" else None)

    draft = load(path, lazy=True)
    weight = StoredWeight(draft.proto.graph.initializer[0], draft.folder)
    moved = PermutedWeight(weight, array.shape, (2, 0, 1), want.shape)
    assert moved.read().tobytes() == want.tobytes()
    draft.proto.graph.initializer.append(tensor_of(moved, "moved", draft.folder))
    save(draft, tmp_path / "out.onnx")

    kept, made = onnx.load(tmp_path / "out.onnx").graph.initializer
    assert kept == onnx.load(path).graph.initializer[0]
    assert made.raw_data == numpy_helper.from_array(want).raw_data
    assert (made.data_type, tuple(made.dims)) == (dtype, want.shape)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5000), (300, 290)])
def test_any_shape_is_encoded_in_row_major_order(shape, monkeypatch):
    monkeypatch.setattr(payload, "_BLOCK", 20_000)
    view = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).T
    assert b"".join(payload.encode(view, TensorProto.FLOAT)) == view.tobytes()


def sparse(indices, dims):
    values = numpy_helper.from_array(np.float32([7, 9]), "s")
    return SparseWeight(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), dims),
        folder.Folder(),
    )


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_reads_as_a_dense_one(indices):
    assert sparse(indices, [2, 3]).read().tolist() == [[0, 7, 0], [0, 0, 9]]


def test_a_sparse_tensor_that_is_huge_or_damaged_is_not_made_dense():
    assert not sparse([1, 5], [1 << 20, 1 << 20]).readable
    with pytest.raises(ModelError, match="do not fit"):
        sparse([1, 6], [2, 3]).read()
