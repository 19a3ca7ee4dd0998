"""The ways of solving a `Problem`, written once for all back ends. `ladder` is the way in."""
