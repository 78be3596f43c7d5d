"""Whether a wheel is for a worker's Python and CPU, going by the tags in its WHEEL file."""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence

TAG_PATTERN = r"^[a-z0-9_.]{1,32}-[a-z0-9_.]{1,32}-[a-z0-9_.]{1,128}$"
_CPU = re.compile(r"(?:many|musl)?linux(?:_\d+_\d+|\d+)?_(\w+)")


def own_tag() -> str:
    """Gives the tag of a wheel that is built for just this Python and CPU."""
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    abi = python + "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    return f"{python}-{abi}-linux_{os.uname().machine}"


def suits(tags: Sequence[str], worker: str) -> bool:
    """Says whether a wheel with these tags would run on a worker.

    `worker` is its `own_tag`. A wheel whose tags are not known is worth a try.
    """
    return not tags or any(_suits(tag, worker) for tag in tags)


def describe(tags: Sequence[str]) -> str:
    """Gives words such as "Python 3.12 or later on x86_64"."""
    return " or ".join(sorted({_describe(tag) for tag in tags}))


def _suits(tag: str, worker: str) -> bool:
    (python, abi, platform), (our_python, our_abi, ours) = tag.split("-"), worker.split("-")
    if _cpu(platform) not in ("any", _cpu(ours)):
        return False
    if abi == "abi3":  # which a free-threaded Python cannot load
        return our_abi == our_python and _minor(python) <= _minor(our_python)
    if abi == "none":
        return python == our_python or not python.startswith("cp")
    return our_abi in abi.split(".")


def _describe(tag: str) -> str:
    python, abi, platform = tag.split("-")
    which = f"Python 3.{_minor(python)}" if python.startswith("cp") else "any Python"
    if abi == "abi3":
        which += " or later"
    elif abi.endswith("t"):
        which = f"free-threaded {which}"
    return which if platform == "any" else f"{which} on {_cpu(platform)}"


def _minor(python: str) -> int:
    return int(found[1]) if (found := re.match(r"cp3(\d+)", python)) else 0


def _cpu(platform: str) -> str:
    return found[1] if (found := _CPU.match(platform)) else platform
