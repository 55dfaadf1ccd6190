import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

from interface.networks import keras_style, noise, parse
from layoutopt import OptionError, check, count_transposes
from layoutopt.ir_pass import LayoutPass


def with_large_weights():
    return parse(
        """(float[2,32,6,7] x) => (float[2,160,6,7] y) {
            a = Conv(x, kernel)
            b = Transpose<perm=[0,2,3,1]>(a)
            c = Mul(b, gain)
            y = Transpose<perm=[0,3,1,2]>(c)
        }""",
        kernel=(160, 32, 1, 1),
        gain=(6, 7, 160),
    )


def test_it_runs_in_a_pass_list():
    model, layout = ir.from_proto(keras_style()), LayoutPass(channels_first=True)
    passes = [layout, common.RemoveUnusedNodesPass(), common.CheckerPass(full_check=True)]
    result = ir.passes.PassManager(passes)(model)
    assert result.modified and result.model is model
    assert layout.report.after.transposes == count_transposes(ir.to_proto(model)) == 0
    assert check(keras_style(), ir.to_proto(model))
    assert not layout(model).modified


def test_large_lazy_tensors_are_not_read():
    model, reads = ir.from_proto(with_large_weights()), []
    for value in model.graph.initializers.values():

        def read(tensor=value.const_value):
            reads.append(tensor.name)
            return tensor

        value.const_value = ir.LazyTensor(read, value.dtype, value.shape, name=value.name)
    kernel = model.graph.initializers["kernel"].const_value
    assert LayoutPass()(model).modified
    assert reads == []
    assert model.graph.initializers["kernel"].const_value is kernel
    assert count_transposes(ir.to_proto(model)) == 0
    assert check(with_large_weights(), ir.to_proto(model))


def test_external_tensors_survive(tmp_path):
    onnx.save(with_large_weights(), tmp_path / "in.onnx", save_as_external_data=True)
    model = ir.load(tmp_path / "in.onnx")
    LayoutPass()(model)
    ir.save(model, tmp_path / "out.onnx", external_data="out.data")
    assert count_transposes(tmp_path / "out.onnx") == 0
    assert check(with_large_weights(), tmp_path / "out.onnx")


def test_functions_and_large_constant_nodes():
    proto = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[2,40,6,7] x) => (float[2,40,6,7] y) { y = local.Scale(x) }
        <domain: "local", opset_import: ["" : 18]>
        Scale (x) => (y) {
            gain = Constant<value = float[1] {0}>()
            b = Transpose<perm=[0,2,3,1]>(x)
            c = Mul(b, gain)
            y = Transpose<perm=[0,3,1,2]>(c)
        }"""
    )
    proto.functions[0].node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(noise(6, 7, 40))
    )
    model = LayoutPass()(ir.from_proto(proto)).model
    assert count_transposes(ir.to_proto(model)) == 0
    assert check(proto, ir.to_proto(model))


def test_a_failure_leaves_the_model_as_it_was():
    model = ir.from_proto(with_large_weights())
    before = ir.to_proto(model)
    with pytest.raises(OptionError):
        LayoutPass(channels_first=["nonesuch"])(model)
    assert ir.to_proto(model) == before


def test_a_misspelt_keyword_fails_at_once():
    with pytest.raises(TypeError, match="rewrite_op"):
        LayoutPass(rewrite_op=True)
