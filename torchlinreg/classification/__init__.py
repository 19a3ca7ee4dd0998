"""The other two linear models: logistic regression and the perceptron."""

from .logistic import fit_logistic
from .model import LinearClassifier, LogisticModel
from .perceptron import fit_perceptron

__all__ = ["LinearClassifier", "LogisticModel", "fit_logistic", "fit_perceptron"]
