"""Attacks, and the classifiers that they target."""
