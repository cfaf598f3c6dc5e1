"""Whatever breaks a transfer with the Hub, and whatever was being fetched, the user gets one error."""

from pathlib import Path
from types import FunctionType

import pytest
from huggingface_hub import errors
from huggingface_hub.utils import httpx

from kvpop import KvpopError
from kvpop.data.sources import open_source
from kvpop.eval.tasks.entries import LIVECODEBENCH, read_entries
from kvpop.export.hub import locate_export, push_export
from kvpop.hf.models import load_tokenizer

# The library's function that each of kvpop's calls.
TRANSFERS = {
    "kvpop.export.hub.snapshot_download": lambda: locate_export("someone/thing"),
    "huggingface_hub.HfApi.create_repo": lambda: push_export(Path("scorers"), "someone/thing", private=True),
    "transformers.AutoTokenizer.from_pretrained": lambda: load_tokenizer("someone/thing"),
    "datasets.load_dataset": lambda: open_source("hf:someone/thing"),
    "huggingface_hub.hf_hub_download": lambda: list(read_entries(f"hf:{LIVECODEBENCH}:v6@test", "")),
}


def raising(error, module=__name__):
    """A function of that module, which raises `error`."""

    def fail(*args, **kwargs):
        raise error

    return FunctionType(fail.__code__, {"__name__": module}, closure=fail.__closure__)


def answer(status):
    response = httpx.Response(status, request=httpx.Request("GET", "http://hub.invalid"))
    return errors.HfHubHTTPError(f"Status {status}", response=response)


def caused_by(cause):
    error = errors.LocalEntryNotFoundError("It is not in the cache.")
    error.__cause__ = cause
    return error


FAILURES = {
    "Connection refused": raising(httpx.ConnectError("Connection refused")),
    "ReadTimeout": raising(httpx.ReadTimeout("")),
    "Peer closed": raising(httpx.RemoteProtocolError("Peer closed")),
    "No such host": raising(caused_by(httpx.ConnectError("No such host"))),
    "Status 503": raising(answer(503)),
    "A chunk is missing": raising(errors.XetDownloadError("A chunk is missing")),
    "CAS service error": raising(RuntimeError("CAS service error"), "huggingface_hub.file_download"),
}


@pytest.mark.parametrize("reason", FAILURES)
@pytest.mark.parametrize("function", TRANSFERS)
def test_a_broken_transfer_is_named_with_its_fix(function, reason, monkeypatch):
    monkeypatch.setattr(function, FAILURES[reason])
    with pytest.raises(
        KvpopError, match=rf"(someone/thing|{LIVECODEBENCH}).*\({reason}\)\. Check the network"
    ):
        TRANSFERS[function]()


@pytest.mark.parametrize("function", TRANSFERS)
def test_a_wrong_name_is_not_blamed_on_the_transfer(function, monkeypatch):
    monkeypatch.setattr(function, raising(answer(404)))
    with pytest.raises(KvpopError, match="Status 404") as raised:
        TRANSFERS[function]()
    assert "transfer" not in str(raised.value)


def test_other_errors_pass(monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", raising(RuntimeError("Out of memory")))
    with pytest.raises(RuntimeError, match="Out of memory"):
        load_tokenizer("someone/thing")
