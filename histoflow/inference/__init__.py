"""A fitted model with its whole recipe."""
