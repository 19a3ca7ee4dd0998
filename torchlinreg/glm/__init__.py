"""Regression under other losses than the square."""

from .huber import HuberModel, fit_huber
from .poisson import PoissonModel, fit_poisson

__all__ = ["HuberModel", "PoissonModel", "fit_huber", "fit_poisson"]
