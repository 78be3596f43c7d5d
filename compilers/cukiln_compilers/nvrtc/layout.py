"""Where NVRTC runs, and where a request's files lie."""

# NVRTC searches the folder that it runs in. That is empty, and so are the folders above it, as far
# up as any `..` in a shared request can reach.
WORKING_FOLDER = "/".join(["empty"] * 16)
# Inside the working folder. Debug info and `__FILE__` show this name.
TREE_FOLDER = ".include"
