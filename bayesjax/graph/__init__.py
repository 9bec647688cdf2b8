"""Array programs as graphs: capture from JAX, analyse, evaluate and turn back into functions."""
