"""Draws as ArviZ containers."""
