"""Makes docs/api.md from the docstrings of the public names, and of the records that they hold."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from functools import cache
from itertools import pairwise

import layoutopt
import layoutopt.ir_pass
import layoutopt.testing

INTRO = """\
# API reference

<!-- Generated from the docstrings by `python docs/make_pages.py`. -->

The names on this page are public. All other modules may change in any release. Where a result has
`to_dict()`, its fields are also the keys of the [JSON](usage.md#reports) that its command prints.
"""


@cache
def source_of(module):
    return ast.parse(inspect.getsource(sys.modules[module]))


def definition(item):
    body = source_of(item.__module__).body
    return [node for node in body if getattr(node, "name", None) == item.__name__][-1]


def inline(text):
    return " ".join(text.replace("``", "`").split())


def prose(node):
    """The docstring as Markdown, with each entry under Args or Raises as an item of a list."""
    blocks = []
    for block in (ast.get_docstring(node) or "").replace("``", "`").split("\n\n"):
        title, _, rest = block.partition("\n")
        if title in ("Args:", "Raises:", "Returns:"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            items = (re.sub(r"^([\w, ]+):", r"`\1`:", inline(entry)) for entry in entries)
            block = "\n".join([title, "", *(f"- {item}" for item in items)])
        elif block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        blocks.append(re.sub(r"\n {4}(?=\S)", "\n", block))
    return "\n\n".join(blocks)


def signature(function):
    """Without annotations, whose aliases mean nothing outside the source."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def call(function):
    lines = textwrap.wrap(signature(function), 96, subsequent_indent="    ")
    return "\n".join(["```text", *lines, "```"])


def members(cls):
    """The annotation and docstring of each member, with those of its bases in this package."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("layoutopt"):
            found = (own := dict(own_members(base))) | found | own
    return {name: member for name, member in found.items() if not name.startswith("_")}


def own_members(cls):
    for node, following in pairwise([*definition(cls).body, None]):
        if isinstance(node, ast.AnnAssign):
            text = following.value.value if isinstance(following, ast.Expr) else ""
            yield node.target.id, (node.annotation, text)
        elif getattr(node, "name", None) == "__init__":  # the arguments that it keeps
            stored = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
            yield from ((a.arg, (a.annotation, "")) for a in node.args.args if a.arg in stored)
        elif isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
            method = vars(cls)[node.name]
            yield signature(method) if callable(method) else node.name, (node.returns, text)


def held_by(cls):
    """The records that the fields of `cls` name."""
    names = vars(sys.modules[cls.__module__])
    annotations = (kind for name, (kind, _) in members(cls).items() if "(" not in name)
    used = (each.id for kind in annotations for each in ast.walk(kind) if hasattr(each, "id"))
    return [names[name] for name in used if dataclasses.is_dataclass(names.get(name))]


def entry(item):
    node = definition(item)
    parts = [f"### `{item.__name__}`"]
    if not inspect.isclass(item):
        return "\n\n".join([*parts, call(item), prose(node)])
    parts.append(prose(node))
    if issubclass(item, Exception):
        parts.append(f"It derives from {' and '.join(f'`{b.__name__}`' for b in item.__bases__)}.")
    rows = [
        "| `{}` | `{}` | {} |".format(name, ast.unparse(kind).replace("|", r"\|"), inline(text))
        for name, (kind, text) in members(item).items()
    ]
    if rows:
        parts.append("\n".join(["| Member | Type | Meaning |", "|---|---|---|", *rows]))
    return "\n\n".join(filter(None, parts))


def public(module):
    return [getattr(module, name) for name in module.__all__]


def page():
    classes = list(filter(inspect.isclass, public(layoutopt)))
    errors = [each for each in classes if issubclass(each, Exception)]
    records = [each for each in classes if each not in errors]
    for record in records:  # the list grows as it is walked
        records += [each for each in dict.fromkeys(held_by(record)) if each not in records]
    sections = {
        "Functions": [each for each in public(layoutopt) if each not in classes],
        "Results and records": sorted(records, key=lambda each: each.__name__),
        "Errors": errors,
        "`layoutopt.testing`": public(layoutopt.testing),
        "`layoutopt.ir_pass`": public(layoutopt.ir_pass),
    }
    parts = [INTRO.rstrip()]
    for title, items in sections.items():
        parts += [f"## {title}", *map(entry, items)]
    return "\n\n".join(parts) + "\n"
