"""The schedules for matrix products."""
