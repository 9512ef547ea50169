"""`python -m fuser`. Each command is a module with `configure(parser)` and `run(arguments)`."""
