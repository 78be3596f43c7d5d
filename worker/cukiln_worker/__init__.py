"""The compilers, the sandbox that confines them, and the job loop."""
