"""The kernels for many small problems. Each lane of a vector holds a different problem."""
