"""Tests of behaviour. Their oracles are in `oracles.py`, which knows nothing of probgen."""
