"""How clients and servers meet: the headers, the version and the roles."""

from typing import Literal, get_args

JOB_HEADER = "CuKiln-Job"  # CUKILN_JOB, percent-encoded
PROTOCOL_HEADER = "CuKiln-Protocol"

# A client, a server and a worker work together only if they have the same. Raise it for any change
# to a message between them, or to the entries that they exchange, that the other end would misread
# or refuse. A request without the header, such as curl's, is taken to speak this version.
PROTOCOL = "2"
# What a server's log, its statistics and its dashboard say after the name of such a worker.
WORKER_MISMATCH = (
    f"gets no jobs, since it does not speak protocol {PROTOCOL}: "
    "give it the same release of cuKiln as the server"
)

# What a token allows. Each role may do all that the ones before it may.
Role = Literal["read", "compile", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)


def mismatch(client: str, server: str) -> str:
    return (
        f"the client speaks protocol {client[:16]!r} and the server {server[:16]!r}; "
        "upgrade cuKiln on the one with the lower number"
    )
