"""The CPU schedules. Each writes the body that one thread runs."""
