"""How clients and servers meet: the port, the headers, the version and the roles."""

from typing import Literal, get_args

DEFAULT_PORT = 8470
JOB_HEADER = "CuKiln-Job"  # CUKILN_JOB, percent-encoded
PROTOCOL_HEADER = "CuKiln-Protocol"

# Raise this only for a change that an older peer would misread. A new route, or a new member of a
# reply, is none. A request without the header speaks version 1, for good.
PROTOCOL = "1"


# What a token allows. Each role may do all that the ones before it may.
Role = Literal["read", "compile", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)


def mismatch(client: str, server: str) -> str:
    return (
        f"the client speaks protocol {client[:16]!r} and the server {server[:16]!r}; "
        "upgrade cuKiln on the one with the lower number"
    )
