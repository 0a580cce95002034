"""Scans, reviews and filters data sets: loose files, and tar, zip and Parquet shards."""
