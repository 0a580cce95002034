"""Attacks, baselines, parity checks, benchmarks and reports."""
