"""Append-only JSON Lines logs, with their checksums and signatures."""
