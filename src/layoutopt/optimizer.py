"""`optimize`, and the stages that lead from a model or a path to its result.

A model is imported, its inputs are narrowed, its interface is turned, and its layouts are planned.
`explain` calls these stages one by one, so that its trials can share the early ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import onnx

from layoutopt.driver import Outcome, Progress, improve
from layoutopt.errors import InternalError, LayoutoptError, OptionError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.branches import mend_bodies
from layoutopt.interface.caches import find_caches, perms_as_read
from layoutopt.interface.inputs import (
    Dims,
    InputShapes,
    declare_static_outputs,
    make_initializers_constant,
    pin_input_shapes,
)
from layoutopt.interface.layouts import Settings, Wanted, change_layouts
from layoutopt.interface.opset import with_opset
from layoutopt.interface.record import note_flags
from layoutopt.interface.sizes import Typical, assume_typical_sizes
from layoutopt.interface.stale import inference_doubt, new_complaint, seal_for_stale_outputs
from layoutopt.ir.copying import copy_of, release
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Model
from layoutopt.ir.names import Perm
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
from layoutopt.util.text import human_bytes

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
    cache_layout: Literal["keep", "auto"] = "keep",
    freeze_initializers: bool = False,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    typical: Typical | None = None,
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
        permute: For an input or output, or a glob of several, the perm that leads from its old
            layout to its new one. The other side of a cache follows.
        cache_layout: With ``"auto"``, stores a decoder's keys and values, or a recurrent state, as
            the model reads them, if a step is then cheaper.
        freeze_initializers: Makes constants of the initializers that are also inputs.
        input_shape: For an input, or a glob of several, its fixed dims. None leaves one free.
        dim: For the name of a dynamic dim, the size to fix it at in every input.
        typical: For a dynamic dim its usual size, or for an input its usual shape. Bytes and
            costs are counted at these, and nothing is pinned.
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
    keywords = {key: value for key, value in locals().items() if key not in ("model", "progress")}
    request, say = resolve_request(**keywords), progress or silent
    say("reading the model")
    given = load(model, lazy=True)
    with bugs_reported():
        imported = import_at(given, opset)
        say("inferring shapes")
        prepared, outcome = plan(narrow(imported, given, request), request, say)
        report = report_of(prepared, outcome, request)
        report = replace(report, hints=(*_tried_hints(prepared, outcome, request), *report.hints))
        draft = export_model(outcome.model) if report.changed else given
        release(imported)
        release(outcome.model)
        return Result(draft, report, model)


@dataclass(frozen=True)
class Request:
    """The keywords of `optimize`, once they have been checked. Planning reads only `options`."""

    options: Options
    names_target: bool
    layouts: Settings
    cache_layout: str = "keep"
    opset: int | None = None
    freeze_initializers: bool = False
    input_shape: InputShapes | None = None
    dim: Dims | None = None
    typical: Typical | None = None


def resolve_request(**keywords: Any) -> Request:
    """Raises OptionError for a keyword that makes no sense for any model."""
    first, last = (_tensors(keywords.pop(f"channels_{end}", None)) for end in ("first", "last"))
    layouts = first, last, keywords.pop("permute", None) or None
    own = {each.name: keywords.pop(each.name) for each in fields(Request) if each.name in keywords}
    if own.get("cache_layout", "keep") not in ("keep", "auto"):
        raise OptionError(f"cache_layout must be 'keep' or 'auto', not {own['cache_layout']!r}")
    return Request(resolve_options(**keywords), keywords.get("target") is not None, layouts, **own)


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

    def copy(self) -> Prepared:
        """Returns the same with a model that may be edited."""
        model = copy_of(self.model)
        for node, original in zip(model.nodes(), self.model.nodes()):
            node.constrains_dims = original.constrains_dims  # a copy forgets it
        return replace(self, model=model)


def import_at(given: Loaded, opset: int | None) -> Model:
    """Imports the model, after raising it to `opset` if that is given."""
    return import_model(given if opset is None else with_opset(given, opset))


def narrow(model: Model, given: Loaded, request: Request) -> Prepared:
    """Freezes and pins the inputs, infers shapes and drops dead branches. It edits `model`."""
    options, is_raised = request.options, model.proto is not given.proto
    graph, pins = model.graph, request.input_shape or request.dim
    if reason := _reason_to_leave(model):
        if is_raised or pins or request.freeze_initializers or any(request.layouts):
            raise OptionError(f"the flags cannot be honoured: {reason}")
        infer_shapes(model)
        return Prepared(given, model, Start.of(model, options, for_target=False), obstacle=reason)
    warnings, declared = tuple(unmatched(options, model)), graph.input_types + graph.output_types
    if request.freeze_initializers:
        make_initializers_constant(model)
    if pins:
        pin_input_shapes(model, request.input_shape, request.dim)
    assume_typical_sizes(model, request.typical)
    infer_shapes(model, options)
    if pins:
        declare_static_outputs(model)
    is_narrowed = declared != graph.input_types + graph.output_types
    check_invariants(model, "import")
    start = Start.of(model, options, for_target=request.names_target)
    lost_branches, unfit = mend_bodies(model, options, is_narrowed)
    obstacle = f"{unfit} does not fit its data, {_UNPLANNED}" if unfit else None
    is_edited = is_raised or is_narrowed
    return Prepared(given, model, start, warnings, (), is_edited, lost_branches, obstacle)


def plan(narrowed: Prepared, request: Request, say: Progress) -> tuple[Prepared, Outcome]:
    """Turns the interface, which edits the model, and plans the layouts within.

    The layout of the caches is one choice for all layers, so the model is planned for each option.
    """
    if request.cache_layout == "keep":
        return _plan_layouts(_turn_interface(narrowed, request, {}), request, say)
    prepared, outcome = _plan_layouts(_turn_interface(narrowed.copy(), request, {}), request, say)
    if turned := _with_caches_turned(narrowed, request, outcome, say):
        return turned
    has_cache = find_caches(narrowed.model)
    why = "no other layout makes a step cheaper" if has_cache else "the model has no cache"
    warnings = *prepared.warnings, f"--cache-layout changes nothing, since {why}"
    return replace(prepared, warnings=warnings), outcome


def _with_caches_turned(
    narrowed: Prepared, request: Request, kept: Outcome, say: Progress
) -> tuple[Prepared, Outcome] | None:
    """Plans with the caches stored as they are read, and returns that if it beats `kept`.

    A whole cache outweighs any number of a new token's Transposes, so their count does not decide.
    """
    if narrowed.obstacle or not (perms := perms_as_read(narrowed.model, request.options.target)):
        return None
    say("choosing the layout of the caches")
    prepared, turned = _plan_layouts(_turn_interface(narrowed.copy(), request, perms), request, say)
    new, old = ((each.price.violations, each.price.moved) for each in (turned, kept))
    return (prepared, turned) if new < old and not prepared.obstacle else None


def _tried_hints(prepared: Prepared, outcome: Outcome, request: Request) -> Iterator[str]:
    """Plans again for the two flags whose gain is large, and cannot be told in any other way."""
    graph, given, left = prepared.model.graph, prepared.given, outcome.price
    if left.transposes and not graph.initializers.keys().isdisjoint(graph.inputs):
        freezing = replace(request, freeze_initializers=True)
        with suppress(OptionError):  # another flag names such an input, or onnx refuses the result
            frozen = narrow(import_at(given, request.opset), given, freezing)
            frozen, better = plan(frozen, freezing, silent)
            if not frozen.obstacle and (fewer := left.transposes - better.price.transposes) > 0:
                yield (
                    "initializers are listed as inputs, so they are no constants; "
                    f"--freeze-initializers would remove {fewer:,} of the {left.transposes:,} left"
                )
    if left.transposes and request.cache_layout == "keep" and not prepared.interface:
        with suppress(OptionError):
            if turned := _with_caches_turned(prepared, request, outcome, silent):
                yield (
                    "with --cache-layout auto, a step would transpose "
                    f"{human_bytes(turned[1].price.moved)} instead of {human_bytes(left.moved)}"
                    + ("" if request.names_target else "; add your --target, which may not need it")
                )


def silent(line: str) -> None:
    """Shows no progress."""


def _turn_interface(prepared: Prepared, request: Request, caches: dict[str, Perm]) -> Prepared:
    """Gives the inputs and outputs the layouts that were asked for. It edits the model."""
    model, layouts = prepared.model, request.layouts
    changes, warnings = change_layouts(model, layouts, caches)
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


def _plan_layouts(prepared: Prepared, request: Request, say: Progress) -> tuple[Prepared, Outcome]:
    """Plans the model and carries the plan out on a copy. The outcome holds the model to write.

    If onnx would refuse that copy, the preparation comes back with that as its obstacle. Raises
    OptionError if the caller's keywords have made a model that onnx refuses.
    """
    model, given = prepared.model, prepared.given
    if complaint := prepared.is_edited and new_complaint(export_model(model), given):
        raise OptionError(f"with these flags the model would not load: {complaint}")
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
        kept = replace(import_model(given), typical=model.typical)  # the file keeps its branches
        outcome = replace(outcome, model=kept)
        infer_shapes(outcome.model, request.options)
    return prepared, outcome


def report_of(prepared: Prepared, outcome: Outcome, request: Request) -> Report:
    start, changes = prepared.start, prepared.interface
    if obstacle := prepared.obstacle:
        counts = start.counts, measure(outcome.model)
        report = Report(*counts, False, start.nominal, warnings=(obstacle,))
    else:
        report = report_on(outcome, start, request.options, {each.name for each in changes})
    warnings, changed = prepared.warnings + report.warnings, prepared.is_edited or outcome.changed
    return replace(report, interface=changes, warnings=warnings, changed=changed)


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
