"""The concretization service, which owns the caches."""
