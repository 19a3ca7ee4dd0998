"""Regression under other losses than the square."""

from .poisson import PoissonModel, fit_poisson

__all__ = ["PoissonModel", "fit_poisson"]
