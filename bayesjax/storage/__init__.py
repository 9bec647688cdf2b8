"""The stored form of a model and its data, and the checks made before it is used again."""
