import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub.utils import httpx
from support import untrained_export

from kvpop import KvpopError
from kvpop.export import read_export, write_export
from kvpop.export.hub import push_export
from kvpop.hf.tiny import tiny_model
from kvpop.loading import load_policy


@pytest.fixture
def folder(tmp_path):
    return untrained_export(tiny_model(), "mlstm", tmp_path / "export")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_round_trip_over_an_earlier_export(folder):
    export = read_export(folder)
    write_export(export, folder)
    assert read_export(folder).config == export.config
    torch.testing.assert_close(read_export(folder).scorer.state_dict(), export.scorer.state_dict())
    assert [path.name for path in folder.parent.iterdir()] == ["export"]
    assert "tiny:llama" in (folder / "README.md").read_text()


def test_a_config_saved_by_a_windows_editor(folder):
    expected, path = read_export(folder).config, folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_export(folder).config == expected


@pytest.mark.parametrize("name", ["config.json", "scorers.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(KvpopError, match=f"{name} is .*truncated"):
        read_export(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, r"config.json has format version 4.*Upgrade"),
        ({"format": None}, "config.json is not a kvpop export"),
        ({"scorer": {"kind": "gru"}}, "bad field scorer.kind"),
        ({"scorer": {"kind": "mlp"}}, "does not hold the scorers"),
        ({"scorer": {"kind": "mlp", "decay": 1}}, "bad field scorer"),
    ],
)
def test_a_config_that_cannot_be_followed(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(KvpopError, match=message):
        read_export(folder)


def test_other_files_are_never_replaced(folder):
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(KvpopError, match="something other than an export"):
        write_export(read_export(folder), folder)
    assert (folder / "notes.txt").read_text() == "mine"


def test_an_export_loads_by_its_hub_id(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--scorers", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert load_policy("someone/scorers").identity == load_policy(folder).identity
    with pytest.raises(KvpopError, match="'someone/else' is not a folder here"):
        load_policy("someone/else")


def test_an_export_into_the_current_folder_keeps_it_and_its_permissions(folder, monkeypatch):
    folder.chmod(0o700)
    (folder / "config.json").chmod(0o600)
    monkeypatch.chdir(folder)
    write_export(read_export(folder), Path())
    assert {path.name for path in Path().iterdir()} == {"README.md", "config.json", "scorers.safetensors"}
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "config.json")] == [0o700, 0o600]


def test_a_public_repository_gets_nothing_unasked(tmp_path):
    with patch("kvpop.export.hub.HfApi", autospec=True) as hub:
        api = hub.return_value
        api.repo_info.return_value.private = False
        with pytest.raises(KvpopError, match="which everyone can read"):
            push_export(tmp_path, "you/scorers", private=True)
        api.upload_folder.assert_not_called()
        push_export(tmp_path, "you/scorers", private=False)
        api.upload_folder.assert_called_once()


@pytest.mark.parametrize("step", ["create_repo", "repo_info", "upload_folder"])
def test_a_push_that_loses_its_connection_says_so(tmp_path, step):
    with patch("kvpop.export.hub.HfApi", autospec=True) as hub:
        getattr(hub.return_value, step).side_effect = httpx.ConnectError("No route")
        with pytest.raises(KvpopError, match=r"was not pushed .*\(No route\)"):
            push_export(tmp_path, "you/scorers", private=True)


def test_pushing_uploads_the_folder_and_a_failure_keeps_it(tmp_path):
    with patch("kvpop.export.hub.HfApi", autospec=True) as hub:
        api = hub.return_value
        api.create_repo.return_value.repo_id = "you/scorers"
        push_export(tmp_path, "scorers", private=True)
        assert api.create_repo.call_args.kwargs["private"] is True
        uploaded = api.upload_folder.call_args.kwargs
        assert (uploaded["repo_id"], uploaded["folder_path"]) == ("you/scorers", tmp_path)
        api.upload_folder.side_effect = OSError("401 Unauthorized")
        with pytest.raises(KvpopError, match=r"The export is in .* 401 Unauthorized"):
            push_export(tmp_path, "scorers", private=True)
