"""Triton's NVIDIA back end, from its IR to a cubin. Only this folder imports Triton."""
