"""Source capture: describes a kernel and all that it can reach, or says why it cannot.

Capture never guesses. Whatever it cannot prove complete raises `Uncapturable`, and the kernel
takes the bytecode route, where the client's own frontend has the last word.
"""
