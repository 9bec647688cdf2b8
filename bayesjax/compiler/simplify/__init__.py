"""Passes over a whole log density that make its gradient cheaper.

They read only the graph, so they serve any family, and a likelihood that is written by hand. They
come last: what they leave is for compiling, and hides the structure that analyses look for.
"""
