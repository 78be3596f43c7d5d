"""How clients and servers meet: the port, the headers and the version."""

DEFAULT_PORT = 8470
JOB_HEADER = "CuKiln-Job"  # CUKILN_JOB, percent-encoded
PROTOCOL_HEADER = "CuKiln-Protocol"

# Raise this only for a change that an older peer would misread. A new route, or a new member of a
# reply, is none. A request without the header speaks version 1, for good.
PROTOCOL = "1"


def mismatch(client: str, server: str) -> str:
    return (
        f"the client speaks protocol {client[:16]!r} and the server {server[:16]!r}; "
        "upgrade cuKiln on the one with the lower number"
    )
