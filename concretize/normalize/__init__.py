"""Rewrites a concrete graph into the few primitives that code generation knows."""
