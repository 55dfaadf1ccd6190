"""tract, which runs a Transpose as one or more MoveAxis ops."""

import json

import tract

from drivers import MODEL, short_type


def run(feeds, output_names):
    parsed = tract.onnx().load(MODEL)
    for index, array in enumerate(feeds.values()):
        parsed.set_input_fact(
            index, "".join(f"{size}," for size in array.shape) + short_type(array)
        )
    for index in range(len(output_names)):
        parsed.set_output_fact(index, None)  # a declared symbolic dim would clash with the sizes
    plan = parsed.into_model().into_runnable()
    results = plan.run(list(feeds.values()))
    ops = [node["op_name"] for node in json.loads(plan.profile_json(None))["nodes"]]
    return [each.to_numpy().copy() for each in results], {"layout_ops": ops.count("MoveAxis")}
