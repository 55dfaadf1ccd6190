"""The in-memory model: nodes, values, symbolic dims, and the algebra of element orders."""
