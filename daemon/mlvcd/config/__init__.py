"""The schema of the configuration file, its loader, and the resulting settings."""
