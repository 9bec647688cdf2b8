"""Summing out discrete latent sites, and drawing them again."""
