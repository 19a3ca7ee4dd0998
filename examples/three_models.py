"""Three linear models tell malignant from benign tumours. Each wins under its own error measure."""

import torch
from sklearn.datasets import load_breast_cancer

import torchlinreg as tlr

X, benign = map(torch.tensor, load_breast_cancer(return_X_y=True))
X, y = X[:, :10], 2.0 * benign - 1  # the ten mean measurements, in their own units

# Ten-fold cross-validation is one batch: the data is shared, and each problem has its own mask.
held_out = torch.arange(len(y)) % 10 == torch.arange(10)[:, None]
X, y = X[None], y[None]
regression = tlr.fit(X, y, weights=~held_out)
logistic = tlr.fit_logistic(X, y, weights=~held_out)
perceptron = tlr.fit_perceptron(X, y, weights=~held_out)

scores = {
    "linear regression": regression.predict(X),
    "logistic regression": logistic.decision_function(X),
    "pocket perceptron": perceptron.decision_function(X),
}
measures = {
    "squared error": lambda score: (score - y).square(),
    "cross-entropy": lambda score: torch.nn.functional.softplus(-y * score),
    "0-1 error": lambda score: (y * score <= 0).double(),
}

for title, rows in ("Training rows", ~held_out), ("Held-out rows", held_out):
    print(f"\n{title:21}" + "".join(f"{name:>15}" for name in measures))
    for name, score in scores.items():
        print(f"{name:21}" + "".join(f"{measure(score)[rows].mean():15.4f}" for measure in measures.values()))
