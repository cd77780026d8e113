"""Markov kernels: pure steps from a batch of states to the next, which keep the target."""
