"""OpenCV's DNN module. It names its layers' types, but not their sizes."""

from typing import Any

import cv2
import numpy as np

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel


class OpenCv(Driver):
    version = cv2.__version__

    def load(self) -> None:
        cv2.setNumThreads(self.threads or -1)
        self.net = cv2.dnn.readNetFromONNX(self.path)

    def run(self, feeds: Arrays) -> Any:
        for name, array in feeds.items():  # a bare array of rank 3 would be taken for an image
            self.net.setInput(cv2.Mat(array, wrap_channels=False), name)
        return self.net.forward(self.outputs)

    def inspect(self) -> Inspection:
        ticks, kernels = [], []
        for _ in range(6):
            self.run(self.feeds)
            ticks.append(np.ravel(self.net.getPerfProfile()[1]))
        for name, taken in zip(self.net.getLayerNames(), zip(*ticks), strict=True):
            op = self.net.getLayer(name).type.replace("Permute", "Transpose")  # as in OpenCV 4
            kernels.append(Kernel(op, name, cost=1000 * float(min(taken)) / cv2.getTickFrequency()))
        return Inspection.of(kernels, "Transpose", "TransformLayout")
