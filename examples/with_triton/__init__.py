"""Plain Triton programs that know nothing of cuKiln. Running them on a GPU needs PyTorch."""
