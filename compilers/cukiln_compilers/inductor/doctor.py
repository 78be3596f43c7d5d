"""What `cukiln doctor` says of this machine's PyTorch."""

from collections.abc import Iterator

from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.inductor.install import SUPPORTED, find_package, pytorch_at, version_of

_TOPIC = "torch.compile"


def diagnose(farm: Farm) -> Iterator[Diagnosis]:
    if not (package := find_package()):
        return
    name = f"PyTorch {version_of(package)}".strip()
    if pytorch_at(package):
        shared = "shares its graphs" if farm.uploads else "gets graphs, and shares none"
        yield Diagnosis(_TOPIC, f"{name}; with --share-graphs this client {shared}")
    else:
        seen = f"{name} is not supported, so only its kernels are shared"
        yield Diagnosis(
            _TOPIC, seen, f"install PyTorch {' or '.join(SUPPORTED)}", not farm.is_named
        )
