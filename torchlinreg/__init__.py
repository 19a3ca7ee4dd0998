"""Linear regression on PyTorch: one fit or millions, fast and accurate by default."""

from . import linalg
from .classification import (
    LinearClassifier,
    LogisticModel,
    MultinomialModel,
    fit_logistic,
    fit_multinomial,
    fit_perceptron,
)
from .glm import HuberModel, PoissonModel, fit_huber, fit_poisson
from .groups import GroupModel
from .groups.fitting import fit_groups
from .inference import Summary, summarize, summarize_groups, summarize_rolling
from .model import ConvergenceError, DescentModel, LinearModel
from .regression import fit
from .rolling import RollingModel
from .rolling.fitting import fit_rolling
from .selection import LassoCVModel, RidgeCVModel, lasso_cv, ridge_cv
from .solvers.descent import GradientDescent
from .streaming import Accumulator

__all__ = [
    "Accumulator", "ConvergenceError", "DescentModel", "GradientDescent", "GroupModel", "HuberModel", "LassoCVModel",
    "LinearClassifier", "LinearModel", "LogisticModel", "MultinomialModel", "PoissonModel", "RidgeCVModel",
    "RollingModel", "Summary", "fit", "fit_groups", "fit_huber", "fit_logistic", "fit_multinomial", "fit_perceptron",
    "fit_poisson", "fit_rolling", "lasso_cv", "linalg", "ridge_cv", "summarize", "summarize_groups",
    "summarize_rolling",
]  # fmt: skip
__version__ = "0.1.0"
