"""How a kernel is to be checked. All of it is in the source key."""

from typing import NamedTuple

from cukiln_compilers.checks.terms import Term
from cukiln_core.values import Json


class Policy(NamedTuple):
    # Comparisons over the parameters' shapes and values, in 64 bits.
    requires: tuple[Term, ...] = ()
    deny_in_kernel_checks: bool = False
    force_device_checks: bool = False
    disable_hoisting: bool = False
    # Only cukiln.launch can verify launch checks. Every other caller gets them on the device.
    verified_at_launch: bool = False

    def to_json(self) -> Json:
        return self._asdict() | {"requires": [term.to_json() for term in self.requires]}

    @classmethod
    def from_json(cls, sent: Json) -> "Policy":
        flags = (sent[name] for name in cls._fields[1:])
        return cls(tuple(map(Term.from_json, sent["requires"])), *flags)
