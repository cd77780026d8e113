"""Files on disk, and migrations from their older formats."""
