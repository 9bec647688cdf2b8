"""A model bound to its data, and the targets that methods work on."""
