"""The statistic that an `Accumulator` keeps in place of its rows."""
