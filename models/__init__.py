"""Worked models. The scripts in `inference/` train them."""
