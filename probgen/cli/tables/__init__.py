"""Table files: finding their cells, reading their columns, and writing them back."""
