"""Regression under other losses than the square."""
