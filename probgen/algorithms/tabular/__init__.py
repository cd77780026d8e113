"""What a DDPM works out about a table before its network is trained."""
