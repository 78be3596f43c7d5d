"""Helion's tuning results, through its public plug-in for a remote cache.

A result holds a config, and a bad one could do more than cost time. So it is an upload, and not a
tuning record. Helion's kernels are Triton's, and are served as those are.
"""
