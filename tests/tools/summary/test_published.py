"""Totals of two well-known networks, built from their papers' tables with unstored weights."""

import pytest
from onnx import TensorProto, helper

import layoutopt


class Network:
    def __init__(self):
        self.nodes, self.weights, self.channels = [], [], {"x": 3}

    def add(self, op, *inputs, channels=None, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="never_read")
        self.weights.append(tensor)
        return name

    def conv(self, x, width, size=1, stride=1, group=1, relu=True):
        kernel = self.weight(width, self.channels[x] // group, size, size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        x = self.add("Conv", x, kernel, channels=width, **window)
        x = self.add("BatchNormalization", x, *(self.weight(width) for _ in range(4)))
        return self.add("Relu", x) if relu else x

    def classifier(self, x):
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        y = self.add("Gemm", x, self.weight(1000, self.channels[x]), self.weight(1000), transB=1)
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 224, 224])]
        outputs = [helper.make_tensor_value_info(y, TensorProto.FLOAT, [1, 1000])]
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def resnet50(strides_first):
    """The paper strides in a block's first Conv, and torchvision in its second."""
    net = Network()
    x = net.conv("x", 64, 7, 2)
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            first, second = (stride, 1) if strides_first else (1, stride)
            y = net.conv(net.conv(x, width, 1, first), width, 3, second)
            y = net.conv(y, 4 * width, relu=False)
            shortcut = x if block else net.conv(x, 4 * width, 1, stride, relu=False)
            x = net.add("Relu", net.add("Add", y, shortcut))
    return net.classifier(x)


def mobilenet_v2():
    net = Network()
    x = net.conv("x", 32, 3, 2)
    for expansion, width, blocks, stride in [
        *[(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)],
        *[(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)],
    ]:
        for block in range(blocks):
            hidden = expansion * net.channels[x]
            y = net.conv(x, hidden) if expansion > 1 else x
            y = net.conv(y, hidden, 3, 1 if block else stride, group=hidden)
            y = net.conv(y, width, relu=False)
            x = net.add("Add", x, y) if block else y
    return net.classifier(net.conv(x, 1280))


def test_resnet50():
    totals = layoutopt.summary(resnet50(strides_first=False)).totals
    assert totals.parameters == 25_557_032  # torchvision
    assert round(totals.mult_adds / 1e9, 3) == 4.089  # torchvision
    assert totals.running_statistics == 53_120  # Keras's non-trainable parameters
    original = layoutopt.summary(resnet50(strides_first=True)).totals
    assert original.mult_adds == pytest.approx(3.8e9, rel=0.02)  # the paper


def test_mobilenet_v2():
    totals = layoutopt.summary(mobilenet_v2()).totals
    assert totals.parameters == 3_504_872  # torchvision
    assert round(totals.mult_adds / 1e9, 3) == 0.301  # torchvision
    assert totals.running_statistics == 34_112  # Keras's non-trainable parameters
