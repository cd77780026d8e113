"""Integrals of the model's density: the evidence, and the likelihood of each group."""
