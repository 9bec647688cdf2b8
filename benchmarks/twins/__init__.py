"""The suite's models again, as Stan and PyMC users would write them."""
