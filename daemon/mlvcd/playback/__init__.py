"""Reading footage: the timeline, seeking and decoding."""
