import os
from pathlib import Path

import pytest

from kvpop import KvpopError
from kvpop.files import atomic_folder, atomic_path, check_writable
from kvpop.workflows.replies import write_replies


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"), atomic_path(path) as draft:
        draft.write_text("half of the n")
        raise OSError("No space left on device")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_written_file_has_the_usual_permissions(tmp_path):
    with atomic_path(tmp_path / "ours") as draft:
        draft.touch(mode=0o600)
    (tmp_path / "plain").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_a_file_written_again_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "result"
    path.touch()
    path.chmod(mode)
    with atomic_path(path) as draft:
        assert draft.parent.stat().st_mode & 0o077 == 0
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_partial_replies_are_as_private_as_their_output(tmp_path):
    def replies(_):
        yield {"text": "Secret."}
        raise KeyboardInterrupt

    (tmp_path / "out").touch(mode=0o600)
    with pytest.raises(KeyboardInterrupt):
        write_replies(tmp_path / "out", ["run"], replies)
    assert (tmp_path / "out.partial").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_never_replaced(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(KvpopError, match="a device or a pipe"):
        check_writable(tmp_path / name)
    with pytest.raises(KvpopError, match="a device or a pipe"), atomic_path(tmp_path / name) as draft:
        draft.touch()
    assert (tmp_path / name).is_fifo()


@pytest.mark.parametrize(
    ("output", "reads"),
    [
        ("folder/rule.py", {"inputs": ["link"]}),
        ("link", {"inputs": ["folder"]}),
        ("folder/rule.py", {"inputs": ["~/folder"]}),
        ("folder/rule.py", {"loaded": ["mine=folder/rule.py:Rule"]}),
        ("folder/model.safetensors", {"loaded": ["folder"]}),
    ],
)
def test_an_input_is_never_replaced(tmp_path, monkeypatch, output, reads):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("folder").mkdir()
    for name in ("rule.py", "model.safetensors", "queries.safetensors"):
        Path("folder", name).touch()
    Path("link").symlink_to("folder/rule.py")
    check_writable(Path("folder/queries.safetensors"), inputs=["", "hf:a/b"], loaded=["folder"])
    with pytest.raises(KvpopError, match="overwrite the input"):
        check_writable(Path(output), **reads)


def test_a_folder_loses_its_earlier_files_only_to_whole_new_ones(tmp_path):
    def write(*names):
        with atomic_folder(tmp_path, ["mark", "more"], "mark", "a result") as draft:
            for name in names:
                (draft / name).touch()

    write("mark", "more")
    with pytest.raises(KvpopError, match="Cannot write"):
        write("mark", "no/folder")
    assert {path.name for path in tmp_path.iterdir()} == {"mark", "more"}
    write("mark")
    assert {path.name for path in tmp_path.iterdir()} == {"mark"}
