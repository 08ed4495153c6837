"""The daemon: its lifecycle, workers, recording pipeline, triggers and systemd integration."""
