"""Linear regression on PyTorch: one fit or millions, fast and accurate by default."""

from .classification import LinearClassifier, LogisticModel, fit_logistic, fit_perceptron
from .inference import Summary, summarize
from .model import ConvergenceError, DescentModel, LinearModel
from .regression import fit
from .solvers.descent import GradientDescent

__all__ = [
    "ConvergenceError", "DescentModel", "GradientDescent", "LinearClassifier", "LinearModel", "LogisticModel",
    "Summary", "fit", "fit_logistic", "fit_perceptron", "summarize",
]  # fmt: skip
__version__ = "0.1.0"
