"""`layer_graph` shows a model, or the planner's own graph of it, as a networkx graph."""

from inspect import signature
from typing import Any

import networkx as nx
from onnx import helper

from layoutopt.errors import OptionError
from layoutopt.files.load import ModelSource, load
from layoutopt.interface.inputs import pin_input_shapes
from layoutopt.interface.sizes import assume_typical_sizes
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.ir.orders import as_perm, dims_of, natural, real_dims
from layoutopt.options import resolve_options
from layoutopt.plan.planner import make_plan
from layoutopt.plan.price import CostModel
from layoutopt.plan.strip import LayerGraph, Slot, Source, reader_at
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.graphs import scope_titles, shown_dims, shown_shape


def layer_graph(model: ModelSource, *, stripped: bool = False, **keywords: Any) -> nx.MultiDiGraph:
    """Gives the layers of a model as nodes, with an edge for each tensor that passes between two.

    A node goes by its name, made unique. It has the attributes `op`, `name`, `scope` (None in the
    main graph), and the `shapes` and `dtypes` of its outputs. Inputs and outputs are nodes too,
    with the ops ``"input"`` and ``"output"``; weights are not. An edge has `tensor`, `shape` and
    `dtype`. A dim is a size, a name or None, and an unknown shape or dtype is None. `dim` and
    `input_shape` fix sizes, as for `optimize`.

    With `stripped`, it shows the graph that the planner works on, under the `keywords` of
    `optimize` that limit or widen the plan. Transposes, Reshapes and lone activations have
    dissolved into the edges, which gain `transposed` (the reader sees another order than was
    written), `perm` (None unless a plain Transpose does that) and `planned_transposed` (so it is
    after the first round of planning). Nodes and edges gain `region`, a number or None, and nodes
    gain `layouts`: the shapes in which they could write their result, their own first.

    Raises ModelError if the model cannot be read, and OptionError for a bad keyword. The argument
    is not changed.
    """
    shapes, dims = keywords.pop("input_shape", None), keywords.pop("dim", None)
    if unknown := keywords.keys() - signature(resolve_options).parameters.keys():
        raise OptionError(f"layer_graph takes no {min(unknown)!r}; apply that with optimize first")
    options, imported = resolve_options(**keywords), import_model(load(model, lazy=True))
    pin_input_shapes(imported, shapes, dims)
    assume_typical_sizes(imported)
    infer_shapes(imported, options)
    view = _View(imported)
    if stripped:
        view.add_stripped(LayerGraph(imported, options))
    else:
        view.add_all()
    return view.graph


class _View:
    """Gives the vertices and edges of a graph the names and attributes that users see."""

    def __init__(self, model: Model) -> None:
        self.model, self.graph, self.titles = model, nx.MultiDiGraph(), scope_titles(model)
        self.namer, self.keys = Namer([]), dict[object, str]()

    def add_all(self) -> None:
        for scope in self.model.scopes():
            for value in scope.inputs:
                self._node(value, scope)
            reads: list[tuple[Node | Slot, Value]] = [
                (n, v) for n in scope.nodes for v in n.reads()
            ]
            reads += [((scope, index), value) for index, value in enumerate(scope.outputs)]
            for node in scope.nodes:
                if node.op != "Constant":
                    self._node(node, scope)
            for reader, value in reads:
                if not value.weight:
                    self._edge(value.producer or value, reader, value, scope)

    def add_stripped(self, stripped: LayerGraph) -> None:
        """Shows `stripped.graph`. There each tensor is a vertex between its writer and its readers,
        and here it becomes an edge for each time that it is read."""
        tensors = [vertex for vertex in stripped.graph if isinstance(vertex, Source)]
        writers = {source: next(stripped.graph.predecessors(source)) for source in tensors}
        plan = make_plan(stripped, CostModel(stripped.options))
        regions = {s: i for i, region in enumerate(plan.regions) for s in region.sources}
        for source, writer in writers.items():
            written = plan.made.get(source.value, natural(source.value))
            for use in () if source.value.weight else source.uses:
                self._edge(writer, reader_at(use.slot), use.value, source.graph).update(
                    transposed=bool(use.layout.order),
                    perm=as_perm(dims_of(source.value), use.layout),
                    planned_transposed=written.order != plan.wanted.get(use.slot, use.layout).order,
                    region=regions.get(source),
                )
        for _, data in self.graph.nodes(data=True):
            data.update(region=None, layouts=data["shapes"][:1])
        for index, region in enumerate(plan.regions):
            for layer in region.layers:
                if layer.node in self.keys:
                    shapes = (
                        shown_dims(real_dims(each[-1].shape)) for each in layer.domain.layouts
                    )
                    self.graph.nodes[self.keys[layer.node]].update(
                        region=index, layouts=list(dict.fromkeys(shapes))
                    )

    def _node(self, item: Node | Value | Slot, scope: Graph, read: Value | None = None) -> str:
        if item not in self.keys:
            if isinstance(item, Node):
                op, name, values = item.op, item.label, [v for v in item.outputs if v]
            else:
                op, value = ("input", item) if isinstance(item, Value) else ("output", read)
                assert value is not None
                name, values = value.name, [value]
            self.keys[item] = self.namer.fresh(name)
            shapes, dtypes = list(map(shown_shape, values)), list(map(_dtype, values))
            self.graph.add_node(
                self.keys[item],
                op=op,
                name=name,
                scope=self.titles.get(scope),
                shapes=shapes,
                dtypes=dtypes,
            )
        return self.keys[item]

    def _edge(self, writer: Node | Value, reader: Node | Slot, read: Value, scope: Graph) -> Any:
        ends = self._node(writer, scope), self._node(reader, scope, read)
        key = self.graph.add_edge(
            *ends, tensor=read.name, shape=shown_shape(read), dtype=_dtype(read)
        )
        return self.graph.edges[(*ends, key)]


def _dtype(value: Value) -> str | None:
    known = value.dtype in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(value.dtype).name if known else None
