"""networkx graphs with no attributes, which take a third of the memory and are built sooner."""

from typing import Any

import networkx as nx

_NO_ATTRIBUTES: dict[str, Any] = {}


class _Lean:
    def node_attr_dict_factory(self) -> dict[str, Any]:
        return _NO_ATTRIBUTES

    edge_attr_dict_factory = node_attr_dict_factory


class LeanGraph(_Lean, nx.Graph):  # type: ignore[misc]
    pass


class LeanDiGraph(_Lean, nx.DiGraph):  # type: ignore[misc]
    pass
