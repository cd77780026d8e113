"""The `probgen` command."""
