"""The exceptions that mlvcd raises for expected failures. Each message is one line that names the cause."""

import re

# `Path` collapses `://` to `:/`. Passwords are often typed unescaped, so one extends to the last `@`. Without
# an `@`, as in a truncated URL, whatever follows the colon and is not a port number counts as the password.
_USERINFO_PASSWORD = re.compile(
    r"(?<=[a-z0-9]{2})(:/{1,2}[^\s/:\[]{0,256}:)"
    r"(?:\S{1,1024}(?=@)|(?![0-9]{1,5}\b)(?:.{1,256}(?=@)|[^\s'\"]+))",
    re.IGNORECASE,
)
_QUERY_PASSWORD = re.compile(
    r"([?&;/_](?:login)?(?:pass(?:word|wd|phrase)?|pwd|pas)=)[^\s&'\"]+", re.IGNORECASE
)


def redact_passwords(text: str) -> str:
    """Replace the password of each URL in `text`, in its userinfo or its parameters, with `***`."""
    return _QUERY_PASSWORD.sub(r"\1***", _USERINFO_PASSWORD.sub(r"\1***", text))


class MlvcdError(Exception):
    """An operation failed. Commands exit with status 1."""

    def __str__(self) -> str:
        return redact_passwords(super().__str__())


class UsageError(MlvcdError, ValueError):
    """An argument or a setting is invalid. Commands exit with status 2."""


class FormatError(MlvcdError):
    """Data is corrupt or has an unexpected format."""


class ModelError(MlvcdError):
    """A model is missing, or does not match the model id of a file."""


class BackendError(MlvcdError):
    """A back end failed to run the network."""


class CaptureError(MlvcdError):
    """A camera or a video file provides no usable frames."""


class StoreError(MlvcdError):
    """A store cannot be opened or written."""


def describe_error(error: BaseException) -> str:
    """Return a one-line message with passwords redacted and without Python's `[Errno 2]` prefix."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return redact_passwords(" ".join(text.splitlines())) or type(error).__name__
