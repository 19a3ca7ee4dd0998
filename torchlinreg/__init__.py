"""Linear regression on PyTorch: one fit or millions, fast and accurate by default."""

from .model import ConvergenceError, DescentModel, LinearModel
from .regression import fit
from .solvers.descent import GradientDescent

__all__ = ["ConvergenceError", "DescentModel", "GradientDescent", "LinearModel", "fit"]
__version__ = "0.1.0"
