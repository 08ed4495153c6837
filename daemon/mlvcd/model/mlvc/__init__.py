"""Microsoft's published models, MLVC and MLVC-S: their networks, tables and files."""
