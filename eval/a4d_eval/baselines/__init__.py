"""Other detectors to compare with."""
