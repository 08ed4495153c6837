"""Writing, reading and summarising segments and their journals."""
