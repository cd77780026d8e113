"""The top-down chain, and the conditionals that each family gives it."""
