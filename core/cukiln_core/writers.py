"""The names by which an entry says who put it in the shared cache."""

OWNER = "owner"  # of a server that requires no tokens
WRITER_PATTERN = rf"^({OWNER}|(token|worker) [^\x00]{{1,300}})$"


def token_writer(name: str) -> str:
    return f"token {name}"


def worker_writer(name: str) -> str:
    return f"worker {name}"


def is_uploader(writer: str | None) -> bool:
    """Says whether this writer is a client. An entry that names no writer is a worker's."""
    return writer is not None and not writer.startswith(worker_writer(""))
