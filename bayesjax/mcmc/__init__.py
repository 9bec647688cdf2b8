"""Markov chain Monte Carlo on a density of a flat vector."""
