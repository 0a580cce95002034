"""Fits the scoring head on clean images and writes it into a graph. Needs no torch."""
