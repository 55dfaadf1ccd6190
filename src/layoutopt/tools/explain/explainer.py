"""`explain`: optimizes a model, and accounts for each Transpose that is left."""

from typing import Any

from layoutopt.driver import Progress
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.ir.counting import rests_on_nominal_sizes, transposes
from layoutopt.ir.model import Node
from layoutopt.ir.operands import transpose_perm
from layoutopt.optimizer import Result, optimize, reason_to_leave
from layoutopt.serde.importer import import_model
from layoutopt.shapes.declared import shared_names
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.tools.explain.blockers import BlockerFinder
from layoutopt.tools.explain.near_misses import grouped_near_misses
from layoutopt.tools.explain.option_changes import Keywords, changes_for, options_of, turns
from layoutopt.tools.explain.places import Places
from layoutopt.tools.explain.result import Explanation, NearMisses, Remaining
from layoutopt.tools.explain.trials import Trials
from layoutopt.tools.graphs import import_draft, shown_shape


def explain(model: ModelSource, **keywords: Any) -> Explanation:
    """Says why each Transpose that `optimize` leaves is there, and what would remove it.

    Every fix is tried by running the pass again, so this takes several times as long as
    `optimize`. It takes the same keywords, raises the same errors, and changes nothing.
    """
    say = keywords.pop("progress", None)
    # An iterator of names would be used up by the first run.
    keywords = {key: list(v) if hasattr(v, "__next__") else v for key, v in keywords.items()}
    original = load(model, lazy=True)
    return Inquiry(original, optimize(original, progress=say, **keywords), keywords, say).answer


class Inquiry:
    """The explanation of one result, with the graphs that it was drawn from."""

    def __init__(
        self, original: Loaded, result: Result, keywords: Keywords, say: Progress | None = None
    ) -> None:
        self.options = options_of(keywords)
        self.given, self.optimized = import_model(original), import_draft(result._draft)
        infer_shapes(self.optimized, self.options)
        self.cancelled = cancelled_transposes(self.optimized, self.options.target)
        self.places = Places(self.given)
        self.survey = self.places.survey(self.optimized, self.cancelled)
        trials = Trials(original, keywords, self.places, self.survey, say or (lambda line: None))
        self.remaining = self._account(result, trials) if self.survey.transposes else {}
        report, kinds = result.report, self.options.rewrites | trials.rewrites
        misses: tuple[NearMisses, ...] = ()
        if not reason_to_leave(self.given):
            misses = grouped_near_misses(original, keywords, self.options, kinds, report)
        self.answer = Explanation(
            given=report.before.transposes,
            transposes=tuple(self.remaining.values()),
            proven=report.proven,
            nominal_sizes=rests_on_nominal_sizes(self.optimized),
            trials=tuple(trials.made),
            warnings=(*report.warnings, *trials.caveats(report.warnings), *trials.warnings),
            cancelled=tuple(
                node.label for node in self.optimized.nodes() if node in self.cancelled
            ),
            target=report.target,
            hints=report.hints if self.options.target.kernel_layout == "channels-last" else (),
            near_misses=misses,
        )

    def _account(self, result: Result, trials: Trials) -> dict[Node, Remaining]:
        """Each Transpose of the optimized model with its cause and fixes, the largest first."""
        model = self.optimized
        run = (entry for entry in transposes(model) if entry[0] not in self.cancelled)
        sizes = dict(sorted(run, key=lambda entry: -entry[1]))
        finder = BlockerFinder(model, self.options)
        conflicts = {node: finder.conflict(node) for node in sizes}
        left_alone = reason_to_leave(model)
        if not left_alone:
            blockers = [
                blocker for each in conflicts.values() for blocker in (each.before, each.after)
            ]
            turned = {change.name for change in result.report.interface}
            changes = [
                *turns(model.graph, finder.wishes, turned),
                *changes_for(trials.original, trials.keywords, self.options, model),
            ]
            changes.sort(key=lambda change: change.keyword == "permute")  # the last resort
            trials.search(changes, {blocker.op for blocker in blockers})
        names = tuple(shared_names(model))
        if_names_hold = {n for n, fixes in trials.fixes.items() if "--no-distinct" in str(fixes)}
        titles = finder.reasons.titles
        scopes = {node: titles.get(graph) for graph in model.scopes() for node in graph.nodes}
        return {
            node: Remaining(
                name=node.label,
                scope=scopes[node],
                shape=shown_shape(node.input(0)),
                perm=None if node.opaque else transpose_perm(node) or None,
                bytes=sizes[node],
                before=before,
                after=after,
                note=left_alone or note,
                fixes=tuple(trials.fixes.get(node, ())),
                shared_dims=names if node in if_names_hold else (),
            )
            for node, (before, after, note) in conflicts.items()
        }
