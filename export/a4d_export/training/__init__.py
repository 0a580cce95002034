"""Trains the residual network: clean augmentation, perturbations, the network and the training loop."""
