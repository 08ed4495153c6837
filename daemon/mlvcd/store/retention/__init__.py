"""Loop recording: the size and age limits, and their enforcement."""
