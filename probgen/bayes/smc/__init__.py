"""Tempered sequential Monte Carlo, for separate modes and for densities with no gradient."""
