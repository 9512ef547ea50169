"""The plan: what the host does in a call, as data."""
