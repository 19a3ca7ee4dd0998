"""The kernels for rolling windows."""
