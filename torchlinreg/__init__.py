"""Linear regression on PyTorch: one fit or millions, fast and accurate by default."""

from . import linalg
from .classification import LinearClassifier, LogisticModel, fit_logistic, fit_perceptron
from .groups import GroupModel
from .groups.fitting import fit_groups
from .inference import Summary, summarize
from .model import ConvergenceError, DescentModel, LinearModel
from .regression import fit
from .rolling import RollingModel
from .rolling.fitting import fit_rolling
from .selection import RidgeCVModel, ridge_cv
from .solvers.descent import GradientDescent
from .streaming import Accumulator

__all__ = [
    "Accumulator", "ConvergenceError", "DescentModel", "GradientDescent", "GroupModel", "LinearClassifier",
    "LinearModel", "LogisticModel", "RidgeCVModel", "RollingModel", "Summary", "fit", "fit_groups", "fit_logistic",
    "fit_perceptron", "fit_rolling", "linalg", "ridge_cv", "summarize",
]  # fmt: skip
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    import importlib

    for module in ("selection", "classification", "glm", "inference", "rolling", "groups"):
        if (
            name[0] != "_"
            and name != module
            and hasattr(found := importlib.import_module(f"{__name__}.{module}"), name)
        ):
            return getattr(found, name)
    raise AttributeError(name)
