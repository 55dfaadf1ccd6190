"""Small decoders with a cache, as exporters write them, and a loop that generates with them."""

import numpy as np
import onnx
from onnx import helper

from models import integers, parse, run, signed

VOCABULARY, WIDTH, HEADS, SHARED, DEPTH = 11, 30, 6, 2, 5


def decoder(layers=2, names=("past.{}.key", "past.{}.value", "present.{}.key", "present.{}.value")):
    """Groups of heads share keys. As with torch's dynamo, the first cache gives the length."""
    inputs, outputs, weights = "", "", {}
    body = f"""h0 = Gather(table, ids) batch = Shape <end = 1> (ids)
        bias = Unsqueeze(mask, middle) new = Shape <start = 1> (ids)
        old = Shape <start = 2, end = 3> ("{names[0].format(0)}") length = Add(old, new)
        wide = Concat <axis = 0> (batch, groups, length, depth)
        flat = Concat <axis = 0> (batch, heads, length, depth)"""
    for n in range(layers):
        past_k, past_v, present_k, present_v = (f'"{name.format(n)}"' for name in names)
        for x, count in zip("qkv", (HEADS, SHARED, SHARED)):
            weights[f"w{x}{n}"] = signed(WIDTH, count * DEPTH + n + ord(x))[:, : count * DEPTH] / 3
            body += f""" {x}{n}a = MatMul(h{n}, w{x}{n}) {x}{n}b = Reshape({x}{n}a, split)
                {x}{n} = Transpose <perm = [0, 2, 1, 3]> ({x}{n}b)"""
        for x, past, present in (("k", past_k, present_k), ("v", past_v, present_v)):
            inputs += f", float[batch,{SHARED},past,{DEPTH}] {past}"
            outputs += f", float[batch,{SHARED},total,{DEPTH}] {present}"
            body += f""" {present} = Concat <axis = 2> ({past}, {x}{n})
                {x}{n}c = Unsqueeze({present}, two) {x}{n}d = Expand({x}{n}c, wide)
                {x}{n}e = Reshape <allowzero = 1> ({x}{n}d, flat)"""
        body += f""" t{n} = Transpose <perm = [0, 1, 3, 2]> (k{n}e)
            u{n} = Mul(t{n}, scale) s{n} = MatMul(q{n}, u{n})
            m{n} = Add(s{n}, bias) p{n} = Softmax(m{n}) o{n} = MatMul(p{n}, v{n}e)
            b{n} = Transpose <perm = [0, 2, 1, 3]> (o{n}) j{n} = Reshape(b{n}, tokens)
            h{n + 1} = Add(h{n}, j{n})"""
    return parse(
        f"""(int64[batch,seq] ids, float[batch,total] mask {inputs})
        => (float[batch,seq,{VOCABULARY}] logits {outputs})
        {{ {body} logits = MatMul(h{layers}, head) }}""",
        **weights,
        table=signed(VOCABULARY, WIDTH),
        head=signed(WIDTH, VOCABULARY),
        scale=np.float32(0.7),
        groups=integers(SHARED, HEADS // SHARED),
        heads=integers(HEADS),
        depth=integers(DEPTH),
        middle=integers(1, 2),
        two=integers(2),
        split=integers(0, 0, -1, DEPTH),
        tokens=integers(0, 0, WIDTH),
    )


def merged(model):
    """The same with all its nodes in both branches of an If, and its weights outside."""
    graph, branches = model.graph, {}
    for side in ("then", "else"):
        body = helper.make_graph(graph.node, side, [], graph.output)
        own = {name for node in body.node for name in node.output}
        for names in (each for node in body.node for each in (node.input, node.output)):
            names[:] = [f"{side}/{name}" if name in own else name for name in names]
        for info in body.output:
            info.name = f"{side}/{info.name}"
        branches[f"{side}_branch"] = body
    choice = helper.make_node("If", ["use_cache"], [each.name for each in graph.output], **branches)
    graph.ClearField("node")
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info("use_cache", onnx.TensorProto.BOOL, [1]))
    return model


def generated(model, steps=20):
    """The logits of a greedy generation. The caches start empty, in their declared shapes."""
    feeds, logits = {"ids": integers([3, 1, 4])}, []
    caches = [info for info in model.graph.input if len(info.type.tensor_type.shape.dim) == 4]
    for info in caches:
        sizes = (dim.dim_value for dim in info.type.tensor_type.shape.dim[1:])
        feeds[info.name] = np.zeros((1, *sizes), "f")
    for step in range(steps):
        if model.graph.input[-1].name == "use_cache":
            feeds["use_cache"] = np.array([step > 0])
        scores, *presents = run(model, feeds | {"mask": np.zeros((1, 3 + step), "f")})
        feeds |= {info.name: present for info, present in zip(caches, presents, strict=True)}
        feeds["ids"] = scores[:, -1:].argmax(-1)
        logits.append(scores[0, -1])
    return np.array(logits)
