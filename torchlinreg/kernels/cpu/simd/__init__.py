"""What all CPU kernels are built from: a vector type, separately compiled stages, and reads of strided data."""
