"""Learned priors in users' Pyro models, and the posteriors of those models."""
