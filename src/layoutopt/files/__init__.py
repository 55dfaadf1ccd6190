"""Models on disk: reading them, reading their weights, and writing them whole or not at all."""
