"""Builds detector files from CLIP and the residual network, and engines from detector files."""
