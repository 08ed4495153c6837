"""Model packages, and the networks that their graphs are built from."""
