"""Why a CUDA C++ compile must run where its files are."""


class Unshareable(Exception):
    """The files that would travel may not give the same result as the real folders."""
