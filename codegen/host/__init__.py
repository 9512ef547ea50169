"""The generated Python function that checks a key, allocates and launches."""
