"""Adaptive Hamiltonian Monte Carlo, with many walkers in one batch."""
