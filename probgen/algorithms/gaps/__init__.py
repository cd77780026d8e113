"""Rows with missing cells, and cells that are intervals: training, scoring and imputing."""
