"""A Pyro program as a batched, differentiable function of flat vectors."""
