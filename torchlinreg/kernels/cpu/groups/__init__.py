"""The kernels that sort a table's rows by group, and copy the groups into padded batches."""
