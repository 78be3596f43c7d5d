"""Shell wrappers around the real tileiras, for the faults that a healthy one never has."""

from pathlib import Path

from cukiln_compilers.tileiras.install import find_toolkit

REAL = find_toolkit().program


def wrapper(path, on_compile):
    """Runs `on_compile` for each real compile, with the output's path in $3. Probes pass by."""
    path = Path(path)
    staged = path.with_suffix(".new")
    staged.write_text(
        "#!/bin/sh\n"
        f"real='{REAL}'\n"
        'case "$*" in *--opt-level*)\n'
        f"{on_compile}\n"
        "esac\n"
        'exec "$real" "$@"\n'
    )
    staged.chmod(0o755)
    staged.replace(path)
    return str(path)


def logging_wrapper(folder):
    """Gives the wrapper, and a function that lists the flags after the target for each compile."""
    log = Path(folder, "assembler.log")
    log.touch()
    path = wrapper(Path(folder, "logging-tileiras"), f"echo \"$*\" >> '{log}'")
    return path, lambda: [line.partition(" sm_90 ")[2] for line in log.read_text().splitlines()]
