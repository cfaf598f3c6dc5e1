"""Rules for the repository itself."""

import ast
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
from tiers import TIERS

ROOT = Path(__file__).parents[1]


def definitions(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kind)]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in sorted((ROOT / "kvpop").rglob("*.py")):
        for node in definitions(path, ast.ClassDef):
            places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_there_is_no_symbolic_link():
    """Git on Windows checks one out as a text file."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    assert [name for name in names if name and (ROOT / name).is_symlink()] == []


def test_the_tiers_name_tests_that_exist():
    """A test that was renamed would otherwise drop out of its tier unnoticed."""
    existing = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        file = path.relative_to(ROOT / "tests").as_posix()
        existing.add(file)
        existing.update(f"{file}::{node.name}" for node in definitions(path, ast.FunctionDef))
    assert [entry for entries in TIERS.values() for entry in entries if entry not in existing] == []
