"""Between ONNX protos and the IR: one importer and one exporter."""
