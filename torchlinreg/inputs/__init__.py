"""From what the caller passed to a checked `Problem`: containers, labels, shapes and bad values."""
