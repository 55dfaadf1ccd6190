"""onnxruntime's WebGPU provider, which is also what runs in a browser."""

import os
from typing import Any

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from layoutopt.runtimes.drivers.ort import OnnxRuntime, plugin_session

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
ort.register_execution_provider_library("webgpu", plugin.get_library_path())


class WebGpu(OnnxRuntime):
    def open(self, options: Any, **keywords: Any) -> Any:
        self.provider = plugin.get_ep_name()
        return plugin_session(self.provider, self.path, options, {})
