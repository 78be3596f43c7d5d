"""The compilers, behind one interface. The client, the server and the worker all use them."""
