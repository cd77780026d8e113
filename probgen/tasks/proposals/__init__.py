"""Proposals for importance sampling."""
