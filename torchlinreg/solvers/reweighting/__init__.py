"""Minimise a convex loss by Newton's method, as iteratively reweighted least squares.

A step replaces each row's loss by a parabola (`Loss.parabola`), so that the next plane is a weighted regression with
the same penalty (`iterate`). Most problems need no more than that, with Cholesky for the regression: a short step
proves that the minimum is near, however the plane got there. The others go on with safeguards: the whole ladder for
each regression, a `line_search`, and a test for whether there is a minimum at all (`separation`).
`newton` has both loops. A logistic fit with many features first tries to do with `one_factor`.
Huber's fit may run them for several `deltas`.
"""

from .newton import MAX_STEPS, Outcome, Result, solve

__all__ = ["MAX_STEPS", "Outcome", "Result", "solve"]
