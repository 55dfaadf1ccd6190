"""Sessions on the execution providers that onnxruntime loads as plugins."""

import onnxruntime as ort

from drivers import MODEL


def open_session(name, library, options, provider_options):
    """Fails, rather than fall back to the CPU, if the provider cannot start."""
    ort.disable_telemetry_events()
    ort.register_execution_provider_library(name, library)
    devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise RuntimeError(f"{name} found no device")
    options.intra_op_num_threads = 1
    options.add_provider_for_devices(devices[:1], provider_options)
    return ort.InferenceSession(MODEL, options, enable_fallback=False)
