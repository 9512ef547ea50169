"""The standalone API."""
