"""The kernels that multiply one design with many targets. Each lane of a vector holds a different target."""
