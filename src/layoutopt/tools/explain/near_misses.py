"""Finds the places that look like a pattern, such as attention or a norm, and were not replaced."""

from collections import defaultdict
from collections.abc import Collection

from layoutopt.files.load import Loaded
from layoutopt.interface.inputs import narrow_inputs
from layoutopt.interface.opset import with_opset
from layoutopt.options import Options
from layoutopt.patterns.matching import SAME_OPS, near_misses
from layoutopt.plan.strip import LayerGraph
from layoutopt.report import Report
from layoutopt.serde.importer import import_model
from layoutopt.tools.explain.option_changes import Keywords
from layoutopt.tools.explain.result import NearMisses


def grouped_near_misses(
    original: Loaded, keywords: Keywords, options: Options, kinds: Collection[str], report: Report
) -> tuple[NearMisses, ...]:
    """Looks at the model with the caller's opset and input shapes, but before it is planned, since
    other layouts can change a pattern past recognition."""
    opset = keywords.get("opset")
    model = import_model(original if opset is None else with_opset(original, opset))
    freezes = keywords.get("freeze_initializers", False)
    narrow_inputs(model, options, freezes, keywords.get("input_shape"), keywords.get("dim"))
    replaced_later = {(each.kind, each.node) for each in report.rewritten}
    groups = defaultdict(list)
    for kind, node, reason in near_misses(LayerGraph(model, options), {SAME_OPS, *kinds}):
        if (kind, node.label) not in replaced_later:
            groups[kind or None, node.op, reason].append(node.label)
    return tuple(NearMisses(*key, tuple(nodes)) for key, nodes in groups.items())
