"""Prints a plan as a Python function, and links that to its kernels and to torch."""
