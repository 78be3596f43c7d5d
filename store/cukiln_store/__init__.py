"""Where the shared cache keeps its entries. The server and the worker both use it."""
