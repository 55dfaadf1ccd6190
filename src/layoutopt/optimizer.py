"""`optimize`: the whole pipeline, from a model or a path to a result."""

from collections.abc import Mapping, Sequence

import onnx

from layoutopt.driver import Progress, measure
from layoutopt.errors import InternalError, LayoutoptError
from layoutopt.files.draft import Draft
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.hints import layout_hints
from layoutopt.interface.inputs import (
    declare_static_outputs,
    make_initializers_constant,
    pin_input_shapes,
)
from layoutopt.interface.layouts import change_layouts
from layoutopt.interface.stale import fails_inference, seal_for_stale_outputs
from layoutopt.ir.copying import release
from layoutopt.ir.counting import rests_on_nominal_sizes
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Model
from layoutopt.options import AxisRule, Names, listed, settle, unmatched
from layoutopt.plan.cost_model import CostModel
from layoutopt.report import InterfaceChange, Report
from layoutopt.serde.exporter import draft_unchanged, export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model, standard_opsets
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.strategy import improve
from layoutopt.target.loader import TargetSource
from layoutopt.target.model import Target
from layoutopt.util.collector import collection_paused
from layoutopt.util.text import some_of


class Result(ModelOutput):
    """An optimized model, and the report on it. Made by `optimize`."""

    def __init__(self, draft: Draft, report: Report, source: object) -> None:
        super().__init__(draft, source)
        self.report = report


@collection_paused()
def optimize(
    model: ModelSource | Loaded,
    *,
    target: TargetSource | Target | None = None,
    rewrite_ops: bool = False,
    skip_rewrite: Names = (),
    max_rank: int | None = None,
    channels_first: bool | Names | None = None,
    channels_last: bool | Names | None = None,
    permute: Mapping[str, Sequence[int]] | None = None,
    freeze_initializers: bool = False,
    input_shape: Mapping[str, Sequence[int]] | None = None,
    include: Names = (),
    exclude: Names = (),
    exclude_op: Names = (),
    keep: Names = (),
    elementwise: Names = (),
    rules: Mapping[str, AxisRule] | None = None,
    distinct_dims: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Removes Transposes from a model, given as a ModelProto or a path.

    By default the result is a drop-in replacement, with no more Transposes and no more bytes
    transposed than the argument, which is never changed. The same model and keywords always give
    the same bytes, and optimizing the result changes nothing.

    Args:
        target: The runtime or compiler to plan for: a built-in name, or the path of a TOML file.
            The default is ``"portable"``, or ``"fewest"`` with `rewrite_ops`.
        rewrite_ops: May swap an op for an equal form in another layout.
        skip_rewrite: The kinds of rewrite to do without.
        max_rank: Creates no tensor of a higher rank, and lowers those that there are.
        channels_first, channels_last: The inputs and outputs to turn to that layout, or True for
            every image-like one.
        permute: For an input or output, the perm that leads from its old layout to its new one.
        freeze_initializers: Makes constants of the initializers that are also inputs.
        input_shape: For an input, the dims to fix it at.
        include, exclude: The nodes that may change, by scope prefix or glob.
        exclude_op: The op types that keep their layout.
        keep: The inner tensors that keep their name and layout.
        elementwise: The custom ops, as ``DOMAIN.OP``, that work element by element.
        rules: For any other custom op, which of its axes correspond.
        distinct_dims: Never relies on input dims of one name being equal.
        progress: Is called with a line of text at each stage.

    Raises:
        ModelError: The model cannot be read, or is malformed.
        OptionError: A keyword is malformed, or does not fit the model.
        InternalError: A bug in layoutopt.
    """
    options = settle(
        target=target,
        rewrite_ops=rewrite_ops,
        skip_rewrite=skip_rewrite,
        max_rank=max_rank,
        distinct_dims=distinct_dims,
        include=include,
        exclude=exclude,
        exclude_op=exclude_op,
        keep=keep,
        elementwise=elementwise,
        rules=rules,
    )
    say = progress or (lambda line: None)
    say("reading the model")
    loaded = load(model, lazy=True)
    try:
        graph = import_model(loaded)
        if reason := reason_to_leave(graph):
            infer_shapes(graph)
            counts, nominal = measure(graph), rests_on_nominal_sizes(graph)
            report = Report(counts, counts, proven=False, nominal_sizes=nominal, warnings=(reason,))
            return Result(draft_unchanged(loaded), report, model)
        warnings = unmatched(options, graph)
        edited = freeze_initializers and make_initializers_constant(graph)
        if input_shape:
            pin_input_shapes(graph, input_shape)
        say("inferring shapes")
        infer_shapes(graph, options)
        if input_shape:
            declare_static_outputs(graph)
        check_invariants(graph, "import")
        before, nominal = measure(graph), rests_on_nominal_sizes(graph)
        changes: list[InterfaceChange] = []
        if channels_first or channels_last or permute:
            first, last = _tensors(channels_first), _tensors(channels_last)
            changes, notes = change_layouts(graph, first, last, permute)
            warnings += notes
            check_invariants(graph, "interface")
            infer_shapes(graph, options)
        stale = seal_for_stale_outputs(graph)
        outcome = improve(graph, options, say)
        if outcome.trusted_names:
            shared = some_of(outcome.trusted_names)
            warnings.append(
                f"the result relies on inputs agreeing in the dims named {shared}; "
                "--distinct-dims does without that"
            )
        report = Report(
            before,
            measure(outcome.model) if outcome.rounds or changes else before,
            proven=outcome.proven,
            nominal_sizes=nominal or rests_on_nominal_sizes(outcome.model),
            renamed=outcome.renamed,
            rewritten=tuple(outcome.rewritten),
            interface=tuple(changes),
            hints=()
            if options.holds_nodes
            else tuple(layout_hints(outcome.model, CostModel(options))),
            warnings=tuple(warnings),
        )
        changed = outcome.rounds or edited or input_shape or changes
        draft = export_model(outcome.model) if changed else draft_unchanged(loaded)
        release(outcome.model)
        if stale and not (edited or input_shape or changes) and fails_inference(draft, loaded):
            reason = (
                f"the declared shape of the output {stale!r} is wrong, so the model is unchanged"
            )
            report = Report(before, before, proven=False, nominal_sizes=nominal, warnings=(reason,))
            draft = draft_unchanged(loaded)
        return Result(draft, report, model)
    except (LayoutoptError, MemoryError):
        raise
    except Exception as error:
        raise InternalError("the graph", f"{type(error).__name__}: {error}") from error


def _tensors(given: bool | Names | None) -> bool | tuple[str, ...]:
    return bool(given) if given is None or isinstance(given, bool) else listed(given)


def reason_to_leave(model: Model) -> str | None:
    """Why the model as a whole must come back as it is."""
    newest = onnx.defs.onnx_opset_version()
    opsets = [graph.opset for graph in (model.graph, *model.functions.values())]
    if max(opsets) > newest:
        return (
            f"opset {max(opsets)} is newer than onnx {onnx.__version__} knows ({newest}), "
            "so the model is unchanged; upgrade onnx"
        )
    if 0 < opsets[0] < OLDEST_OPSET:
        return f"opset {opsets[0]} is older than {OLDEST_OPSET}, so the model is unchanged"
    for listed_opsets in map(standard_opsets, (model.proto, *model.proto.functions)):
        if listed_opsets and listed_opsets[-1] != max(listed_opsets):
            return (
                "the standard domain is imported at several versions, and runtimes "
                "differ on which counts, so the model is unchanged"
            )
    if model.proto.training_info:
        return "the model holds training steps that refer to its tensors, so it is unchanged"
    return None
