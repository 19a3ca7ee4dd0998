"""The kernels that take one problem at a time, with vectors along its rows.

They serve problems that are too few, too tall or too large to have a lane each. `steps` runs them.
"""
