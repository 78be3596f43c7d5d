"""What `cukiln doctor` says of this machine's tileiras."""

from cukiln_compilers.diagnosis import Diagnosis
from cukiln_compilers.tileiras.assemble import ask
from cukiln_compilers.tileiras.install import PATH_VARIABLE
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.replies import Failure


def diagnose_install(toolkit: Toolkit | None) -> Diagnosis:
    if not toolkit:
        return Diagnosis("tileiras", "none here, so a program cannot fall back in an outage")
    try:
        if ask(toolkit, "--version"):
            return Diagnosis("tileiras", toolkit.program)
        seen = f"{toolkit.program} prints no version"
    except Failure as failure:
        seen = failure.log
    except OSError as error:
        seen = f"{toolkit.program} could not be started: {error.strerror}"
    return Diagnosis("tileiras", seen, f"install it again, or correct {PATH_VARIABLE}")
