import pytest

from kvpop.cli.main import main


@pytest.fixture
def kvpop(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns what it printed."""
    pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("sys.argv", ["kvpop"])

    def run(*argv):
        capsys.readouterr()
        main([str(argument) for argument in argv])
        return capsys.readouterr()

    return run


@pytest.fixture
def refused(kvpop, capsys):
    """Runs a command that must fail, and returns its message."""

    def run(*argv):
        with pytest.raises(SystemExit) as stopped:
            kvpop(*argv)
        assert stopped.value.code == 2
        return capsys.readouterr().err.partition(f"kvpop {argv[0]}: error: ")[2]

    return run
