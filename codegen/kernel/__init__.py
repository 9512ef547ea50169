"""The kernel IR that both back ends share, and its analyses."""
