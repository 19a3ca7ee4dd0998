"""The active-set method of `portable.active_set`, one fit at a time. A vector holds rows of one column."""
