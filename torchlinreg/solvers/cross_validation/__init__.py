"""The held-out errors of ridge regression. `validation.solve` is the way in."""
