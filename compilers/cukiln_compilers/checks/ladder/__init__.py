"""The bounds-check ladder. It sees terms and loops; the adapter reads and writes cuda-tile's IR.

For each axis of each tile access it must establish `0 <= i` and `i * t < e`, for index i, tile
step t and extent e. It stops at the first rung that decides:

    1 provenance   the index iterates that very axis                        costs nothing
    2 static       arithmetic and enclosing conditions prove it;            nothing
                   or the index is a block id, and the grid must fit        once, at launch
    3 declared     the kernel's preconditions prove it                      once, at launch
    4 launch       shapes, scalars and the grid decide it, over all loops   once, at launch
    5 residual     a device assert, before the outermost loop that can      on the device

A plain access may fall to rung 5. A bounded access may not, and has no block-id rung.

An access is conditional if it may be skipped: inside an `if` or a `while`, after a `return`,
`break` or `continue`, or in a loop that has one. It never gets a launch check or a compile error,
and its assert never leaves the condition, since the run that skips it is valid.
"""
