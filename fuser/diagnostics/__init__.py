"""Why something was compiled, what that cost, and how to avoid it."""
