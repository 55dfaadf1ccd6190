"""`optimize`, and the stages that lead from a model or a path to its result.

A model is imported, its inputs are narrowed, its interface is turned, and its layouts are planned.
`explain` calls these stages one by one, so that its trials can share the early ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import onnx

from layoutopt.driver import Outcome, Progress, improve
from layoutopt.errors import InternalError, LayoutoptError, OptionError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.branches import mend_bodies
from layoutopt.interface.inputs import Dims, InputShapes, narrow_inputs
from layoutopt.interface.layouts import Perms, Wanted, change_layouts
from layoutopt.interface.opset import with_opset
from layoutopt.interface.record import note_flags
from layoutopt.interface.stale import inference_doubt, new_complaint, seal_for_stale_outputs
from layoutopt.ir.copying import release
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Model
from layoutopt.options import Names, Options, listed, resolve_options, unmatched
from layoutopt.plan.price import FREE
from layoutopt.report import InterfaceChange, Report
from layoutopt.report_builder import Start, measure, report_on
from layoutopt.rules.rule import AxisRule
from layoutopt.serde.exporter import export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model, standard_opsets
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.loader import TargetSource
from layoutopt.target.model import Target
from layoutopt.util.collector import collection_paused

_UNPLANNED = "so the layouts within the model are unchanged"


class Result(ModelOutput):
    """An optimized model, and the report on it. Made by `optimize`."""

    def __init__(self, draft: Loaded, report: Report, source: object) -> None:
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
    request = resolve_request(
        target=target,
        rewrite_ops=rewrite_ops,
        skip_rewrite=skip_rewrite,
        max_rank=max_rank,
        channels_first=channels_first,
        channels_last=channels_last,
        permute=permute,
        freeze_initializers=freeze_initializers,
        input_shape=input_shape,
        dim=dim,
        opset=opset,
        include=include,
        exclude=exclude,
        exclude_op=exclude_op,
        keep=keep,
        elementwise=elementwise,
        rules=rules,
        distinct_dims=distinct_dims,
    )
    say = progress or (lambda line: None)
    say("reading the model")
    given = load(model, lazy=True)
    with bugs_reported():
        imported = import_at(given, opset)
        say("inferring shapes")
        prepared = turn_interface(narrow(imported, given, request), request)
        require_loads(prepared)
        prepared, outcome = plan_layouts(prepared, request, say)
        report = report_of(prepared, outcome, request)
        draft = export_model(outcome.model) if report.changed else given
        release(imported)
        release(outcome.model)
        return Result(draft, report, model)


@dataclass(frozen=True)
class Request:
    """The keywords of `optimize`, once they have been checked. Planning reads only `options`."""

    options: Options
    names_target: bool
    opset: int | None
    freeze_initializers: bool
    input_shape: InputShapes | None
    dim: Dims | None
    layouts: tuple[Wanted, Wanted, Perms | None]
    """These are the settings of `channels_first`, `channels_last` and `permute`."""


def resolve_request(
    *,
    channels_first: bool | Names | None = None,
    channels_last: bool | Names | None = None,
    permute: Perms | None = None,
    freeze_initializers: bool = False,
    input_shape: InputShapes | None = None,
    dim: Dims | None = None,
    opset: int | None = None,
    **planning: Any,
) -> Request:
    """Raises OptionError for a keyword that makes no sense for any model."""
    options, names_target = resolve_options(**planning), planning.get("target") is not None
    layouts = _tensors(channels_first), _tensors(channels_last), permute or None
    return Request(options, names_target, opset, freeze_initializers, input_shape, dim, layouts)


def _tensors(given: bool | Names | None) -> Wanted:
    return bool(given) if given is None or isinstance(given, bool) else listed(given)


@dataclass(frozen=True)
class Prepared:
    """A model whose shapes are inferred, with all that the report must say of its preparation."""

    given: Loaded
    model: Model
    start: Start
    warnings: tuple[str, ...] = ()
    interface: tuple[InterfaceChange, ...] = ()
    is_edited: bool = False
    """The caller's keywords have changed the model, whatever planning will do."""
    lost_branches: bool = False
    obstacle: str | None = None
    """This says why the model must not be planned, if there is a reason."""


def import_at(given: Loaded, opset: int | None) -> Model:
    """Imports the model, after raising it to `opset` if that is given."""
    return import_model(given if opset is None else with_opset(given, opset))


def narrow(model: Model, given: Loaded, request: Request) -> Prepared:
    """Freezes and pins the inputs, infers shapes and drops dead branches. It edits `model`."""
    options, is_raised = request.options, model.proto is not given.proto
    narrowing = request.freeze_initializers, request.input_shape, request.dim
    if reason := _reason_to_leave(model):
        if is_raised or any(narrowing) or any(request.layouts):
            raise OptionError(f"the flags cannot be honoured: {reason}")
        infer_shapes(model)
        return Prepared(given, model, Start.of(model, options, for_target=False), obstacle=reason)
    warnings = tuple(unmatched(options, model))
    is_narrowed = narrow_inputs(model, options, *narrowing)
    check_invariants(model, "import")
    start = Start.of(model, options, for_target=request.names_target)
    lost_branches, unfit = mend_bodies(model, options, is_narrowed)
    obstacle = f"{unfit} does not fit its data, {_UNPLANNED}" if unfit else None
    is_edited = is_raised or is_narrowed
    return Prepared(given, model, start, warnings, (), is_edited, lost_branches, obstacle)


def turn_interface(prepared: Prepared, request: Request) -> Prepared:
    """Gives the inputs and outputs the layouts that were asked for. It edits the model."""
    model, layouts = prepared.model, request.layouts
    changes, warnings = change_layouts(model, *layouts) if any(layouts) else ([], [])
    check_invariants(model, "interface")
    if changes:
        infer_shapes(model, request.options)
    if changes or request.dim:
        note_flags(model, input_shape=request.input_shape, dim=request.dim, layouts=layouts)
    return replace(
        prepared,
        warnings=(*prepared.warnings, *warnings),
        interface=tuple(changes),
        is_edited=prepared.is_edited or bool(changes),
    )


def require_loads(prepared: Prepared) -> None:
    """Raises OptionError if the caller's keywords have made a model that onnx refuses."""
    complaint = prepared.is_edited and new_complaint(export_model(prepared.model), prepared.given)
    if complaint:
        raise OptionError(f"with these flags the model would not load: {complaint}")


def plan_layouts(prepared: Prepared, request: Request, say: Progress) -> tuple[Prepared, Outcome]:
    """Plans the model and carries the plan out on a copy. The outcome holds the model to write.

    If onnx would refuse that copy, the preparation comes back with that as its obstacle.
    """
    model, given = prepared.model, prepared.given
    outcome = Outcome(model, FREE, proven=False)
    if not prepared.obstacle:
        stale = seal_for_stale_outputs(model)
        planned = improve(model, request.options, say)
        doubt = planned.changed and (stale or inference_doubt(planned.model))
        if doubt and new_complaint(export_model(planned.model), given):
            prepared = replace(prepared, obstacle=f"{doubt}, {_UNPLANNED}")
        else:
            outcome = planned
    if prepared.lost_branches and not (prepared.is_edited or outcome.changed):
        outcome = replace(outcome, model=import_model(given))  # the file keeps its branches
        infer_shapes(outcome.model, request.options)
    return prepared, outcome


def report_of(prepared: Prepared, outcome: Outcome, request: Request) -> Report:
    start, changes, warnings = prepared.start, prepared.interface, prepared.warnings
    changed = prepared.is_edited or outcome.changed
    if prepared.obstacle:
        warnings = (*warnings, prepared.obstacle)
        counts = measure(outcome.model)
        report = Report(start.counts, counts, False, start.nominal, warnings=warnings)
        return replace(report, interface=changes, changed=changed)
    emptied = prepared.lost_branches and changed
    report = report_on(outcome, start, request.options, [*changes], [*warnings], emptied=emptied)
    return replace(report, changed=changed)


@contextmanager
def bugs_reported() -> Iterator[None]:
    """Turns any exception that layoutopt did not raise on purpose into an InternalError."""
    try:
        yield
    except (LayoutoptError, MemoryError):
        raise
    except Exception as error:
        raise InternalError("the graph", f"{type(error).__name__}: {error}") from error


def _reason_to_leave(model: Model) -> str | None:
    """Says why the whole model must come back as it is, if there is a reason."""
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
