"""What is worked out about a table before any network is trained."""
