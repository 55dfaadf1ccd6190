"""Draws the keywords of `optimize` for a graph."""

from layoutopt.rules.traits import ALL_REWRITES, REWRITES, TARGET_REWRITES
from layoutopt.target.loader import builtin_names, load_target

from .case import all_nodes, bodies
from .runtime import newest_opset

_BUILT_IN = builtin_names()
_KERNELS = ["AveragePool", "BatchNormalization", "Conv", "MaxPool", "Resize", "Softmax"]
_AXES = ([-1], [1], [0], [1, -1], [1, 2], [])


def _own_target(b, ops, invited):
    """A user's target, as the keys by which it differs from its base."""
    target = {"base": b.pick(*_BUILT_IN)}
    if invited or b.chance(0.3):
        target["rewrites"] = sorted({*invited, *b.rng.sample(list(ALL_REWRITES), b.pick(0, 3, 9))})
    if b.chance(0.4):
        target["axes"] = {op: b.pick(*_AXES) for op in ops if op != "Transpose" and b.chance(0.4)}
    if b.chance(0.3):
        target["max_rank"] = b.pick(2, 3, 4, 4, 5)
    if b.chance(0.2):
        target["cpu_ops"] = [op for op in ops if b.chance(0.3)]
    if b.chance(0.2):
        target |= {"kernel_layout": "channels-last", "kernel_ops": b.rng.sample(_KERNELS, 4)}
    if b.chance(0.2):
        target["objective"] = b.pick("count", "cost")
    return target


def _mode(b, ops):
    """The target and the rewrites. Mostly they allow a kind that the graph invites."""
    keywords, invited = {}, [b.pick(*b.invited)] if b.invited and b.chance(0.8) else []
    if b.chance(0.7 if invited and invited[0] in REWRITES else 0.35):
        keywords["rewrite_ops"] = True
        if b.chance(0.3):
            keywords["skip_rewrite"] = b.rng.sample(list(ALL_REWRITES), b.pick(1, 3, 6))
    needs_one = invited and (invited[0] in TARGET_REWRITES or not keywords)
    if needs_one or b.chance(0.4):
        fitting = [name for name in _BUILT_IN if set(invited) <= set(load_target(name).rewrites)]
        own = not fitting or b.chance(0.3)
        keywords["target"] = _own_target(b, ops, invited) if own else b.pick(*fitting)
    return keywords


def _selection(b, nodes):
    node = b.pick(*nodes)
    if node.name and b.chance(0.4):
        return {"exclude": [node.name]}
    if node.name and b.chance(0.3):
        return {"include": [each.name for each in nodes if b.chance(0.8)]}
    if b.chance(0.3) and not bodies(node):
        return {"exclude_op": [node.op_type]}
    return {"keep": [node.output[0]]}


def _pinned(b, model, trials):
    """A size for some named dims, and the trials that have those sizes."""
    places = {}
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param not in ("", "?") and info.name in trials[0]:
                places.setdefault(dim.dim_param, []).append((info.name, axis))

    def sizes(trial, name):
        return {trial[owner][axis] for owner, axis in places[name]}

    chosen = [name for name in places if len(sizes(trials[0], name)) == 1 and b.chance(0.6)]
    agreeing = [t for t in trials if all(sizes(t, n) == sizes(trials[0], n) for n in chosen)]
    return {name: min(sizes(trials[0], name)) for name in chosen}, agreeing


def draw_keywords(b, model, trials):
    """The keywords, and those of `trials` that they leave possible."""
    nodes = list(all_nodes(model))
    keywords = b.keywords | _mode(b, sorted({node.op_type for node in nodes if not node.domain}))
    if b.chance(0.2):
        keywords["distinct_dims"] = False
    if b.chance(0.1):
        keywords["max_rank"] = b.pick(2, 3, 4, 4, 5, 8)
    if nodes and b.chance(0.15):
        keywords |= _selection(b, nodes)
    if b.chance(0.1):
        sizes, trials = _pinned(b, model, trials)
        keywords |= {"dim": sizes} if sizes else {}
    if b.opset < newest_opset() and b.chance(
        0.7 if "attention" in b.invited and b.opset < 23 else 0.04
    ):
        newer = b.rng.randint(b.opset + 1, newest_opset())
        keywords["opset"] = min(max(newer, 23), newest_opset()) if b.chance(0.7) else newer
    return keywords, trials
