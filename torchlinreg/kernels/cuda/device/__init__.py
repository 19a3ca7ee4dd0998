"""The Triton kernels themselves. The modules one folder up allocate, launch and check them."""
