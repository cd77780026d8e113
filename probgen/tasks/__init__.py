"""What is asked of a trained chain: sampling, scoring and imputing."""
