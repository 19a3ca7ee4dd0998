"""The exact least-squares solution. `ladder.solve` is the way in."""
