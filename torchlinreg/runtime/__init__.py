"""Threads, devices, memory pages and torch's transforms. Nothing here knows about regression."""
