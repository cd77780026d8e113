"""Markov kernels: pure steps from a batch of states to the next, leaving the target invariant."""
