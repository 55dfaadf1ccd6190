"""The one place that edits. It builds a new layer graph from a plan, and leaves the old intact."""
