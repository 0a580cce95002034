"""From an image to its result: the executors, reading ahead, and scoring views."""
