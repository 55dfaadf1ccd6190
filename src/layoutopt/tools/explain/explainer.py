"""`explain`: optimizes a model, and accounts for each Transpose that is left."""

from collections import defaultdict
from typing import Any

from layoutopt.driver import Progress
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.ir.counting import rests_on_nominal_sizes, transposes
from layoutopt.ir.model import Node
from layoutopt.ir.operands import transpose_perm
from layoutopt.optimizer import bugs_reported, report_of, silent
from layoutopt.patterns.matching import SAME_OPS, near_misses
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.traits import REWRITES
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.tools.explain.blockers import BlockerFinder
from layoutopt.tools.explain.fixes import FixSearch
from layoutopt.tools.explain.option_changes import Keywords
from layoutopt.tools.explain.provenance import Provenance
from layoutopt.tools.explain.result import Explanation, NearMisses, Remaining
from layoutopt.tools.explain.trials import Trials
from layoutopt.tools.graphs import shown_shape
from layoutopt.util.collector import collection_paused


def explain(model: ModelSource, **keywords: Any) -> Explanation:
    """Says why each Transpose that `optimize` leaves is there, and what would remove it.

    Every fix is tried by planning the model again, so this takes several times as long as
    `optimize`. It takes the same keywords, raises the same errors, and changes nothing.
    """
    say = keywords.pop("progress", None)
    # An iterator of names would be used up by the first run.
    keywords = {key: list(v) if hasattr(v, "__next__") else v for key, v in keywords.items()}
    return Analysis(load(model, lazy=True), keywords, say).explanation


class Analysis:
    """Optimizes a model and explains the result. It keeps the graphs, for the HTML report."""

    @collection_paused()
    @bugs_reported()
    def __init__(self, given: Loaded, keywords: Keywords, progress: Progress | None = None) -> None:
        say = progress or silent
        self.trials = trials = Trials(given, keywords)
        request = trials.request(())
        self.prepared, outcome = trials.run((), say)
        self.options, self.optimized = request.options, outcome.model
        self.report = report = report_of(self.prepared, outcome, request)
        self.cancelled = cancelled_transposes(self.optimized, self.options.target)
        as_given = Provenance(trials.imported(request.opset))
        self.provenance = Provenance(self.optimized, as_given, self.cancelled)
        search = FixSearch(trials, self.provenance, say)
        self.remaining = self._account(search) if self.provenance.readers else {}
        self.explanation = Explanation(
            given=report.before.transposes,
            transposes=tuple(self.remaining.values()),
            proven=report.proven,
            nominal_sizes=rests_on_nominal_sizes(self.optimized),
            trials=tuple(search.made),
            warnings=(*report.warnings, *search.warnings),
            cancelled=tuple(n.label for n in self.optimized.nodes() if n in self.cancelled),
            target=report.target,
            hints=report.hints if self.options.target.kernel_layout == "channels-last" else (),
            near_misses=self._near_misses(),
            typical_shapes=report.typical_shapes,
            guessed=report.after.guessed,
        )

    def _account(self, search: FixSearch) -> dict[Node, Remaining]:
        """Finds the cause and the fixes of each Transpose that runs. The largest comes first."""
        model = self.optimized
        run = (entry for entry in transposes(model) if entry[0] not in self.cancelled)
        sizes = dict(sorted(run, key=lambda entry: -entry[1]))
        finder = BlockerFinder(model, self.options)
        conflicts = {node: finder.conflict(node) for node in sizes}
        if not self.prepared.obstacle:
            blocking_ops = {end.op for c in conflicts.values() for end in (c.before, c.after)}
            search.run(finder.wishes, blocking_ops, {each.name for each in self.report.interface})
        titles, fixes = finder.reasons.titles, search.fixes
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
                note=self.prepared.obstacle or note,
                fixes=tuple(x.flags for x, is_whole in fixes[node].items() if is_whole),
                premises={x.flags: x.premise for x in fixes[node] if x.premise},
                partial_fixes=tuple(x for x, is_whole in fixes[node].items() if not is_whole),
            )
            for node, (before, after, note) in conflicts.items()
        }

    def _near_misses(self) -> tuple[NearMisses, ...]:
        """Looks at the model before it was planned, since other layouts can hide a pattern."""
        narrowed, groups = self.trials.narrowed(()), defaultdict(list)
        if narrowed.obstacle:
            return ()
        kinds = {SAME_OPS, *self.options.rewrites, *(REWRITES if self.remaining else ())}
        replaced_later = {(each.kind, each.node) for each in self.report.rewritten}
        for kind, node, reason in near_misses(LayerGraph(narrowed.model, self.options), kinds):
            if (kind, node.label) not in replaced_later:
                groups[kind or None, node.op, reason].append(node.label)
        return tuple(NearMisses(*key, tuple(nodes)) for key, nodes in groups.items())
