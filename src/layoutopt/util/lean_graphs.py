"""A networkx graph with no attributes, which takes a third of the memory and is built sooner."""

from typing import Any

import networkx as nx

_NO_ATTRIBUTES: dict[str, Any] = {}


class LeanDiGraph(nx.DiGraph):  # type: ignore[misc]
    def node_attr_dict_factory(self) -> dict[str, Any]:
        return _NO_ATTRIBUTES

    edge_attr_dict_factory = node_attr_dict_factory
