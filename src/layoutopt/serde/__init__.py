"""Converts ONNX protos to the IR, and back."""
