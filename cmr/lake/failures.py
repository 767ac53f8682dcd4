"""The libraries' errors as ours. They have few classes, so what was being done decides."""

from collections.abc import Iterator
from contextlib import contextmanager

from cmr.errors import AccessError, DataError, Error, ServiceError, UnavailableError, UsageError

_DENIALS = ("ForbiddenError", "UnauthorizedError", "OAuthError", "PermissionError")


def unsupported(table: object, feature: str, action: str = "read") -> UsageError:
    return UsageError(f"Cannot {action} {table}: it has {feature}, which is not supported.")


@contextmanager
def reading_the_log(table: object) -> Iterator[None]:
    """In the script, before anything is changed."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        kind = ServiceError if isinstance(error, OSError) else DataError
        raise _denial_or(kind, error)(f"Cannot read the log of {table}: {_reason(error)}") from None


@contextmanager
def in_doubt(table: object, *certain: type[Error]) -> Iterator[None]:
    """While a commit may have been made. Only the `certain` errors say that it was not."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (ServiceError, *certain)):
            raise
        text = f"It is not known whether {table} has this job's rows: {_reason(error)}"
        raise _denial_or(UnavailableError, error)(text) from None


def _denial_or(kind: type[Error], error: Exception) -> type[Error]:
    return AccessError if type(error).__name__ in _DENIALS else kind


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"
