"""What is computed, for these inputs: the graph IR, its extents, and concretization."""
