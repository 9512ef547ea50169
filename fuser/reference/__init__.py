"""A fusion run one op at a time by eager PyTorch, and the tools that compare with it."""
