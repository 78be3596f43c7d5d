"""Runs the integer scalars of cuda-tile's final IR, one block at a time, with no GPU.

It shares nothing with the ladder: no terms, no intervals and no proofs.
"""

import operator

import cuda.tile as ct


class OutOfRange(Exception):
    """An access would have touched a tile outside its array."""


class Asserted(Exception):
    """A device assert stopped the run."""


class _Jump(Exception):
    def __init__(self, kind, values):
        self.kind, self.values = kind, values


def _c_mod(a, b):
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


_FUNCTIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "and_", "or_")},
    **{name: getattr(operator, name) for name in ("xor", "lshift", "rshift", "neg", "invert")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "cdiv": lambda a, b: -(-a // b),
    "c_mod": _c_mod,
    "min": min,
    "max": max,
    "abs": abs,
}


def _fit(value, var):
    dtype = getattr(var.get_type(), "dtype", None)
    if not isinstance(value, int) or dtype is None or "int" not in dtype.name:
        return value & 1 if dtype is ct.bool_ and isinstance(value, int) else value
    value %= 2**dtype.bitwidth
    is_negative = dtype.name.startswith("int") and value >= 2 ** (dtype.bitwidth - 1)
    return value - 2**dtype.bitwidth * is_negative


def run(body, arguments, grid):
    """An argument is a shape for an array, a list for an array of indices, or an integer."""
    flat = []
    for argument in arguments:
        if isinstance(argument, int):
            flat.append(argument)
        else:
            shape = [len(argument)] if isinstance(argument, list) else argument
            flat += [argument, *shape, *[1] * len(shape)]
    grid = (*grid, 1, 1)[:3]
    for x in range(grid[0]):
        for y in range(grid[1]):
            machine = _Machine(grid, (x, y, 0))
            machine.bind(body.params, flat)
            assert machine.block(body).kind == "return"


class _Machine:
    def __init__(self, grid, block):
        self._grid, self._block, self._values = grid, block, {}

    def bind(self, variables, values):
        for var, value in zip(variables, values, strict=True):
            self._values[var.name] = _fit(value, var)

    def get(self, variables):
        return [self._values[var.name] for var in variables]

    def block(self, block):
        try:
            for op in block:
                self.bind(op.result_vars, self._results(op))
        except _Jump as jump:
            return jump
        raise AssertionError("a block must end with a jump")

    def _results(self, op):
        inputs = self.get(op.all_inputs())
        match op.op:
            case "return" | "break" | "continue" | "end_branch":
                raise _Jump(op.op, inputs)
            case "ifelse":
                jump = self.block(op.then_block if inputs[0] else op.else_block)
                if jump.kind != "end_branch":
                    raise jump
                return jump.values
            case "loop":
                return self._loop(op)
            case "assert":
                if not inputs[0]:
                    raise Asserted(op.message)
                return []
            case "tile_load" | "tile_store" | "tile_atomic_red_view":
                return [self._access(op), None][: len(op.result_vars)]
            case "make_tensor_view":
                return [(inputs[0], self.get(op.shape))]
            case "num_tiles":
                return [-(-extent // step) for extent, _, step in self._axes(op)]
            case "typed_const":
                return [op.value]
            case "tile_bid" | "tile_num_blocks":
                return [(self._block if op.op == "tile_bid" else self._grid)[op.axis]]
            case "raw_where":
                return [inputs[1] if inputs[0] else inputs[2]]
            case "tile_astype" if op.result_var.get_type().dtype is ct.bool_:
                return [inputs[0] != 0]
            case "assume_bounded" | "assume_div_by" | "tile_astype" | "tile_reshape":
                return inputs
            case "make_partition_view" | "make_strided_view":
                return inputs
        if hasattr(op, "fn") and all(isinstance(value, int) for value in inputs):
            return [_FUNCTIONS[op.fn](*inputs)]
        return [None] * len(op.result_vars)

    def _loop(self, op):
        carried = self.get(op.initial_values)
        turns = range(*self.get([op.start, op.stop, op.step])) if op.is_for_loop else range(10**4)
        for turn in turns:
            self.bind(op.body.params, [turn] * op.is_for_loop + carried)
            jump = self.block(op.body)
            if jump.kind == "return":
                raise jump
            carried = jump.values
            if jump.kind == "break":
                break
        return carried

    def _axes(self, op):
        view, [(_, shape)] = op.view.get_type(), self.get([op.view])
        steps = getattr(view, "traversal_steps", view.tile_shape)
        return list(zip([shape[axis] for axis in view.order], view.tile_shape, steps, strict=True))

    def _access(self, op):
        indices = self.get(op.index)
        for index, (extent, size, step) in zip(indices, self._axes(op), strict=True):
            end = index * step + (size if any(getattr(op, "inbounds", ())) else 1)
            if index < 0 or end > extent:
                raise OutOfRange(f"line {op.loc.line}: tile {index} of an extent of {extent}")
        contents = self.get([op.view])[0][0]
        return contents[indices[0]] if isinstance(contents, list) else None
