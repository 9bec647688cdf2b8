"""Approximations to a density, and checks of them."""
