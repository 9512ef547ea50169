"""What `python -m fuser demo` shows."""
