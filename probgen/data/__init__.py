"""What a row and its context are, and the map from their units to internal coordinates."""
