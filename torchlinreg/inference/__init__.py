"""Standard errors, tests and intervals for whole batches of fits."""

from .estimate import summarize
from .summary import Summary, TTest

__all__ = ["Summary", "TTest", "summarize"]
