"""Exact posteriors: conjugate families, and purely discrete models."""
