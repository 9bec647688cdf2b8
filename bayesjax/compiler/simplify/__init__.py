"""Passes over a whole log density that make its gradient cheaper.

They read only the graph, so they serve any family, and a likelihood that is written by hand. They
come last: most leave a graph that is only for compiling, without the structure that analyses need.
"""
