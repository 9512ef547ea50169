"""Concretization: one topological walk that decides each branch and rewrites each op."""
