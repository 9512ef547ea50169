"""The dynamic graph: nodes, the op table, type rules and the verifier."""
