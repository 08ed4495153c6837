"""Event triggers: the button, braking and motion."""
