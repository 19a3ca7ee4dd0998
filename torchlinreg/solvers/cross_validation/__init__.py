"""The held-out errors of ridge regression. `validation.solve` is the way in.

It takes them from `by_gram`, `by_svd` or `wide`. Those share the decompositions of `spectrum`, and
the rows of `folds`.
"""
