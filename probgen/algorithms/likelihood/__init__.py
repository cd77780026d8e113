"""Scoring rows: the bound, importance sampling, the density of the flow, and comparisons."""
