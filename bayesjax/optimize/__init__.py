"""Mode finding on a density of a flat vector."""
