"""Concurrency between decoding and inference: prefetching and request batching."""
