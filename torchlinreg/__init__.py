"""Linear regression on PyTorch: one fit or millions, fast and accurate by default."""

from .groups import GroupModel, fit_groups
from .model import ConvergenceError, DescentModel, LinearModel
from .regression import fit
from .rolling import RollingModel, fit_rolling
from .selection import RidgeCVModel, ridge_cv
from .solvers.descent import GradientDescent
from .streaming import Accumulator

__all__ = ["ConvergenceError", "DescentModel", "GradientDescent", "LinearModel", "fit"]
__all__ += ["Accumulator", "GroupModel", "RidgeCVModel", "RollingModel", "fit_groups", "fit_rolling", "ridge_cv"]
__version__ = "0.1.0"
