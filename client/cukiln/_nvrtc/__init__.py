"""CUDA C++ through the cache."""
