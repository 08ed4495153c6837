"""Frame sources: V4L2 cameras, video files and the demo scene."""
