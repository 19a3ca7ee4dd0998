"""The launchers: each chooses a kernel and its sizes, allocates, and runs it. Nothing here is compiled."""
