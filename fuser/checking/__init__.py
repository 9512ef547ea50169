"""`FUSER_CHECK=1`: eager PyTorch runs beside each call, and a difference raises."""
