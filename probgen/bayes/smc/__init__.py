"""Tempered sequential Monte Carlo over flat vectors. It knows nothing of Pyro."""
