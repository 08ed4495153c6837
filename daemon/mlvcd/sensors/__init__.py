"""Sensors other than cameras: the GPS receiver and the button."""
