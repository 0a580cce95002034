"""The evaluations behind the figures in the docs."""
