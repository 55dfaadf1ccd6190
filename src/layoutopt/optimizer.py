"""`optimize`: the whole pipeline, from a model or a path to a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from layoutopt.driver import Progress, improve
from layoutopt.errors import InternalError, LayoutoptError, OptionError
from layoutopt.files.draft import Draft
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.branches import mend_bodies
from layoutopt.interface.inputs import InputShapes, narrow_inputs
from layoutopt.interface.layouts import change_layouts
from layoutopt.interface.opset import with_opset
from layoutopt.interface.record import note_flags
from layoutopt.interface.stale import inference_doubt, new_complaint, seal_for_stale_outputs
from layoutopt.ir.copying import release
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Model
from layoutopt.options import Names, listed, resolve_options, unmatched
from layoutopt.report import Report
from layoutopt.report_builder import Start, measure, report_on, unchanged_report
from layoutopt.rules.rule import AxisRule
from layoutopt.serde.exporter import draft_unchanged, export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model, standard_opsets
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.loader import TargetSource
from layoutopt.target.model import Target
from layoutopt.util.collector import collection_paused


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
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    opset: int | None = None,
    include: Names = (),
    exclude: Names = (),
    exclude_op: Names = (),
    keep: Names = (),
    elementwise: Names = (),
    rules: Mapping[str, AxisRule] | None = None,
    distinct_dims: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Removes Transposes from a model: a path, bytes, a ModelProto or an ``onnx_ir.Model``.

    By default the result is portable: it has the same ops and interface, in forms that every
    measured runtime handles, with no more Transposes and no more bytes transposed. The argument is
    never changed. The same model and keywords always give the same bytes, and optimizing the
    result changes nothing.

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
        input_shape: For an input, or a glob of several, its fixed dims. None leaves one free.
        dim: For the name of a dynamic dim, the size to fix it at in every input.
        opset: Raises the model to this opset first, if it then gives the same results.
        include, exclude: The nodes that may change, by scope prefix or glob.
        exclude_op: The op types that keep their layout.
        keep: The inner tensors that keep their name and layout.
        elementwise: The custom ops, as ``DOMAIN.OP``, that work element by element.
        rules: For any other custom op, which of its axes correspond.
        distinct_dims: Never relies on input dims of one name being equal. With False, you state
            that they always are.
        progress: Is called with a line of text at each stage.

    Raises:
        ModelError: The model cannot be read, or is malformed.
        OptionError: A keyword is malformed, or does not fit the model.
        InternalError: A bug in layoutopt.
    """
    options = resolve_options(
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
    layouts = _tensors(channels_first), _tensors(channels_last), permute or None
    say = progress or (lambda line: None)
    say("reading the model")
    given = load(model, lazy=True)
    try:
        loaded = given if opset is None else with_opset(given, opset)
        graph = import_model(loaded)
        if reason := reason_to_leave(graph):
            if loaded is not given or any((freeze_initializers, input_shape, dim, *layouts)):
                raise OptionError(f"the flags cannot be honoured: {reason}")
            infer_shapes(graph)
            return Result(draft_unchanged(given), unchanged_report(graph, reason), model)
        warnings = unmatched(options, graph)

        say("inferring shapes")
        narrowed = narrow_inputs(graph, options, freeze_initializers, input_shape, dim)
        check_invariants(graph, "import")
        start = Start.of(graph, options, for_target=target is not None)
        inlined, unfit = mend_bodies(graph, options, narrowed)
        changes, notes = change_layouts(graph, *layouts) if any(layouts) else ([], [])
        warnings += notes
        check_invariants(graph, "interface")
        if changes:
            infer_shapes(graph, options)
        if changes or dim:
            note_flags(graph, input_shape=input_shape, dim=dim, layouts=layouts)
        edited = loaded is not given or narrowed or bool(changes)
        plain = export_model(graph) if edited else draft_unchanged(given)
        if edited and (complaint := new_complaint(plain, given)):
            raise OptionError(f"with these flags the model would not load: {complaint}")
        counts = measure(graph) if edited else start.counts

        def unplanned(reason: str) -> Result:
            why = (*warnings, f"{reason}, so the layouts within the model are unchanged")
            report = Report(start.counts, counts, False, start.nominal, warnings=why)
            return Result(plain, replace(report, interface=tuple(changes), changed=edited), model)

        if unfit:
            return unplanned(f"{unfit} does not fit its data")
        stale = seal_for_stale_outputs(graph)
        outcome = improve(graph, options, say)
        changed = edited or outcome.changed
        report = report_on(outcome, start, options, changes, warnings, emptied=inlined and changed)
        draft = export_model(outcome.model) if outcome.changed else plain
        doubt = stale or inference_doubt(outcome.model)
        release(graph)
        release(outcome.model)
        if outcome.changed and doubt and new_complaint(draft, given):
            return unplanned(doubt)
        return Result(draft, replace(report, changed=changed), model)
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
