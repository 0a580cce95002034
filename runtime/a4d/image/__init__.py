"""From the caller's input to the graph's input: decoding, limits, resizing and crops."""
