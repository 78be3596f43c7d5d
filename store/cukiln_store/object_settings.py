"""Checks the variables that obstore reads, and names the setting that an error comes from."""

import os
import re
from urllib.parse import urlsplit

from cukiln_core.errors import ConfigurationError
from cukiln_store.object_errors import cause_of

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_"}  # the other schemes are Azure's
_ADDRESSES = re.compile(
    "(AWS|AZURE|AZURE_STORAGE)_(ENDPOINT(_URL(_S3|_STS)?)?|METADATA_ENDPOINT|AUTHORITY_HOST)"
    "|AWS_CONTAINER_CREDENTIALS_FULL_URI|GOOGLE_BASE_URL"
)
# These go into a header, a host's name or a signature.
_WORDS = re.compile(
    "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION_)?TOKEN|(DEFAULT_)?REGION|SSE_KMS_KEY_ID)"
    "|AZURE_(STORAGE_)?(ACCOUNT_NAME|(ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN)"
    "|AZURE_(STORAGE_)?(CLIENT|TENANT)_ID|GOOGLE_BEARER_TOKEN"
)
_AWS_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)
# What to look at, by a pattern in the cause. The first that matches counts.
_SUSPECTS = (
    ("NoSuchBucket|ContainerNotFound|InvalidBucketName", "the bucket in --store-url"),
    ("SignatureDoesNotMatch|Missing SecretAccessKey", "AWS_SECRET_ACCESS_KEY"),
    ("InvalidAccessKeyId|Missing AccessKeyId", "AWS_ACCESS_KEY_ID"),
    ("ExpiredToken|InvalidToken", "AWS_SESSION_TOKEN"),
    ("(?i)region|PermanentRedirect|LocationConstraint|AuthorizationHeaderMalformed", "AWS_REGION"),
    ("Invalid Access Key", "AZURE_STORAGE_ACCOUNT_KEY"),
    ("Account must be specified", "AZURE_STORAGE_ACCOUNT_NAME"),
    ("GCP credential", "GOOGLE_SERVICE_ACCOUNT(_KEY) or GOOGLE_APPLICATION_CREDENTIALS"),
    ("URL error|invalid domain", "--store-url"),
    ("HTTP client error", "the {prefix}PROXY_* variables"),
    ("RequestTimeTooSkewed", "this machine's clock"),
    ("AccessDenied|Authoriz|Authentic|403 Forbidden", "the {prefix}* credentials and their rights"),
    ("http://.*builder error", "{prefix}ALLOW_HTTP, which an address without TLS needs"),
)


def check_variables(url: str) -> None:
    """Raises ConfigurationError for one that would make obstore panic at its first use."""
    for name, text in _variables_for(url).items():
        is_address = _ADDRESSES.fullmatch(name)
        if (is_address or _WORDS.fullmatch(name)) and not re.fullmatch("[!-~]*", text):
            raise ConfigurationError(
                f"{name} has a newline, a space or another character that the store cannot take"
            )
        if is_address and not _is_address(text):
            raise ConfigurationError(
                f"{name} must be a URL such as https://host or https://host:9000"
            )
        if (
            name.endswith("_REGION")
            and _WORDS.fullmatch(name)
            and not re.fullmatch(r"[\w.-]*", text)
        ):
            raise ConfigurationError(f"{name} must be a region's name, such as us-east-1")


def relies_on_a_profile(url: str) -> bool:
    variables = _variables_for(url)
    return "AWS_PROFILE" in variables and not any(map(variables.get, _AWS_CREDENTIALS))


def explained(url: str, error: BaseException) -> str:
    """Gives the cause, and the settings that may be behind it."""
    cause, variables = cause_of(error) or "no answer", _variables_for(url)
    if relies_on_a_profile(url):
        return f"{cause}; AWS_PROFILE is not read, so set AWS_ACCESS_KEY_ID and its secret"
    for pattern, suspect in _SUSPECTS:
        if re.search(pattern, cause):
            return f"{cause}; check {suspect.format(prefix=_prefix_of(url))}"
    quoted = [name for name, text in variables.items() if _is_quoted(text, cause)]
    suspects = quoted or [*filter(_ADDRESSES.fullmatch, variables)]
    return f"{cause}; check {' and '.join(suspects) or f'the {_prefix_of(url)}* variables'}"


def _is_quoted(text: str, cause: str) -> bool:
    return bool(re.search(f'"{re.escape(text.strip())}("|$)|: {re.escape(text)}[.:]', cause))


def _is_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        is_plain = not re.search(r"""["<>\\^`{|}?#]""", text) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and is_plain


def _prefix_of(url: str) -> str:
    return _PREFIXES.get(url.partition("://")[0], "AZURE_")


def _variables_for(url: str) -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if name.startswith(_prefix_of(url))}
