"""Linear classifiers: logistic regression for two classes or for many, and the perceptron."""

from .logistic import fit_logistic
from .model import LinearClassifier, LogisticModel
from .multinomial import MultinomialModel, fit_multinomial
from .perceptron import fit_perceptron

__all__ = ["LinearClassifier", "LogisticModel", "MultinomialModel", "fit_logistic", "fit_multinomial", "fit_perceptron"]
