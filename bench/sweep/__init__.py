"""Look for cliffs: time random calls beside the fastest peer that gets them right.

Each family of calls is a module with `measure(rng, numbers)`. That draws one case with at most
about so many numbers, and yields a `timing.Row` for each call that it times.
"""
