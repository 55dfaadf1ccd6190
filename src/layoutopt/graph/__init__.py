"""The layer graph, and the one importer and one exporter between it and ONNX."""
