"""Functions of a chain: training, sampling, the bound, and files on disk."""
