"""The detector file: metadata, checksum and format versions."""
