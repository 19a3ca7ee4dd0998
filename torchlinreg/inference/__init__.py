"""Standard errors, tests and intervals: for batches of fits, groups, windows and streams."""

from .estimate import summarize
from .groups import summarize_groups
from .prediction import Prediction
from .summary import FTest, Summary, TTest
from .windows import summarize_rolling

__all__ = ["FTest", "Prediction", "Summary", "TTest", "summarize", "summarize_groups", "summarize_rolling"]
