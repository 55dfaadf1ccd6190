"""One module for each consumer, run in that consumer's environment and in a scratch folder.

Each has ``run(feeds, output_names)``, which hands MODEL to the consumer. It returns the outputs,
or None from a compiler that runs nothing, and a dict of figures. What it prints goes to LOG.
"""

MODEL, JOB, LOG = "model.onnx", "job.json", "log.txt"
INPUTS, OUTPUTS, FIGURES = "inputs.npz", "outputs.npz", "figures.json"


def layout_work(sizes):
    """The figures for layout ops that write these numbers of bytes."""
    return {"layout_ops": len(sizes), "layout_bytes": int(sum(sizes))}


def narrowed(array):
    """For the runtimes whose widest integers have 32 bits."""
    return array.astype("int32") if array.dtype == "int64" else array


def short_type(array):
    """Such as f32 or i64."""
    return f"{array.dtype.kind}{8 * array.itemsize}"
