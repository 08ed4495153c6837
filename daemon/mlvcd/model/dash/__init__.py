"""The bundled model: its network, trained weights, probability tables and manifest."""
