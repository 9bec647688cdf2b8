"""Benchmarks of bayesjax against its peers; see README.md in this folder."""
