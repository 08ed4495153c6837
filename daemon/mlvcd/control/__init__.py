"""The control socket's server and client, and the metrics derived from its status."""
