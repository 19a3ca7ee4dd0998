"""What `compile_triton` compiles, in a module for each primitive.

Each has `KERNELS`, their names; `SIZES`, a (count, rows, features, targets) for each block shape; and
`launch(problem)`, which calls the real launcher on meta tensors. `SAMPLED`, if it is there, are the sizes that the
architectures share out in the tests, and `widest(arch)` is one that each of them compiles.
"""
