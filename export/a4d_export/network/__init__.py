"""The residual network: one PyTorch module from a view to its logits. Training, export and verification share it."""

from a4d_export.network.model import NetworkOutputs, ResidualNetwork

__all__ = ["NetworkOutputs", "ResidualNetwork"]
