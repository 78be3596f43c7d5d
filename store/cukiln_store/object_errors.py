"""Reads the cause out of obstore's errors, which carry it only as text."""

import re

_MAX_CHARACTERS = 400
_TLS_PROBLEM = r"InvalidCertificate\(\s*(\w+)|InvalidMessage"
_IS_FULL = r"Quota|StorageFull"


def code_of(error: BaseException) -> str:
    """Gives the name that S3, GCS or Azure gave the error, such as NoSuchBucket.

    It may be empty.
    """
    return _element("Code", str(error))


def cause_of(error: BaseException) -> str:
    """Gives the cause in one line, without a URL's query or a key file, which may be secret."""
    text = re.sub(r'invalid type: string ".*"', "invalid type: string", str(error))
    if code := code_of(error):
        return f"{code}: {_element('Message', text)}".removesuffix(": ")[:_MAX_CHARACTERS]
    line = re.sub(r"(://[^\s?]*)\?\S*", r"\1", text.partition("\n")[0])[:_MAX_CHARACTERS]
    if tls := re.search(_TLS_PROBLEM, text):
        return f"{line}: " + (f"bad certificate ({tls[1]})" if tls[1] else "it does not speak TLS")
    below = re.search(r'(?:message|error): "(.*)"', text) if "sending request" in line else None
    return f"{line}: {below[1]}" if below else line


def is_transient(error: BaseException) -> bool:
    """Says whether the store may be away, busy or full, as opposed to refusing its settings."""
    text = str(error)
    if status := re.search(r"status code: (\d+)", text):
        is_full = re.search(_IS_FULL, code_of(error))
        return bool(is_full) or int(status[1]) >= 500 or status[1] in ("408", "429")
    return is_away(error)


def is_away(error: BaseException | None) -> bool:
    """Says whether the store gave no answer at all."""
    text = str(error)
    is_broken_off = "HTTP error" in text and "builder error" not in text
    return isinstance(error, TimeoutError) or (is_broken_off and not re.search(_TLS_PROBLEM, text))


def _element(name: str, text: str) -> str:
    found = re.search(f"<{name}>([^<\n]*)", text)
    return found[1] if found else ""
