"""Metrics, figures and the HTML template of an evaluation report."""
