"""Dataset layouts and sample photos."""
