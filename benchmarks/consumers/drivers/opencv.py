"""OpenCV's DNN module. It names its layers' types, but not their sizes."""

import cv2

from drivers import MODEL

LAYOUT_LAYERS = ("Permute", "TransformLayout", "Transpose")


def run(feeds, output_names):
    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(MODEL)
    for name in feeds:  # a bare array of rank 3 would be taken for an image with channels
        network.setInput(cv2.Mat(feeds[name], wrap_channels=False), name)
    outputs = network.forward(output_names)
    layers = map(network.getLayer, network.getLayerNames())
    return outputs, {"layout_ops": sum(layer.type in LAYOUT_LAYERS for layer in layers)}
