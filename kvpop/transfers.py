"""Transfers to and from the Hugging Face Hub that fail on the way."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

# HTTPError is that of httpx or of httpx2, whichever this release of huggingface_hub uses.
from huggingface_hub.errors import HTTPError, XetDownloadError

from kvpop.errors import KvpopError, headline


@contextmanager
def transferring(failure: str) -> Iterator[None]:
    """Turn a broken transfer, or any error that one caused, into a `KvpopError` that opens with `failure`."""
    try:
        yield
    except Exception as error:
        broken = next(filter(_is_broken_transfer, _causes(error)), None)
        if broken is None:
            raise
        # A timeout may have no message.
        reason = headline(broken).rstrip(".") or type(broken).__name__
        raise KvpopError(
            f"{failure}: the transfer with the Hub failed ({reason}). "
            "Check the network, any proxy and HF_HUB_OFFLINE, and try again."
        ) from error


def _causes(error: BaseException | None) -> Iterator[Exception]:
    while isinstance(error, Exception):
        yield error
        error = error.__cause__


def _is_broken_transfer(error: Exception) -> bool:
    """Tell a failure on the way from the Hub's answer that a name or a login is wrong."""
    if isinstance(error, HTTPError):
        response = getattr(error, "response", None)
        return response is None or _is_busy(response.status_code)
    if isinstance(error, RuntimeError):
        # Xet's compiled code has no class for most of its failures, so they are known by its caller.
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return bool(modules) and modules[-1].startswith("huggingface_hub.")
    return isinstance(error, XetDownloadError | ConnectionError | TimeoutError)


def _is_busy(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
