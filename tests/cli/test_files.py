"""`--file`. These call `main` in this process, which is much quicker than starting one."""

import sys
from types import SimpleNamespace

import pytest

from meshflow import Crew, File, Task
from meshflow.cli import main
from tests.support.fakes import scripted


@pytest.fixture
def agent(tmp_path, monkeypatch):
    agent = scripted("a", "Seen")
    nodes = SimpleNamespace(agent=agent, crew=Crew([Task("Look", agent=agent)]))
    monkeypatch.setitem(sys.modules, "nodes", nodes)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MESHFLOW_MODEL", "openai:unused")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return agent


@pytest.mark.parametrize(
    "arguments",
    [
        ["Look", "--target", "nodes:agent"],
        ["--target", "nodes:agent", "--backend", "trio"],
        ["--target", "nodes:crew"],
    ],
)
def test_files_go_with_the_task_in_order(agent, tmp_path, capsys, arguments):
    (tmp_path / "My photo.PNG").write_bytes(b"pixels")
    (tmp_path / "NOTES").write_bytes(b"words")
    assert main(["run", "--file", " My photo.PNG\r", "--file=~/NOTES", *arguments]) == 0
    assert "Seen" in capsys.readouterr().out
    assert agent.model.requests[0].messages[-1].files == (
        File(b"pixels", "image/png", name="My photo.PNG"),
        File(b"words", "text/plain", name="NOTES"),
    )


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("absent\x1b.png", None, "cannot read 'absent\\x1b.png': No such file"),
        ("~no such user/a.png", None, "No such file"),
        (".", None, "cannot read '.': Is a directory"),
        (" ", None, "must not be blank"),
        ("scan.unheard", b"\xff", "if it is a text, save it as UTF-8"),
        ("dump.bin", b"\xff", "no known type; give an image"),
        ("latin.txt", b"caf\xe9", "'latin.txt': the file 'latin.txt' (text/plain) is not UTF-8"),
        ("empty.png", b"", "is empty"),
        ("huge.pdf", 2**30, "larger than 50 MiB"),
    ],
)
def test_a_file_that_cannot_be_sent_is_explained(agent, tmp_path, capsys, path, content, cause):
    if content is not None:
        with (tmp_path / path).open("wb") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    with pytest.raises(SystemExit, match="2"):
        main(["run", "Look", "--target", "nodes:agent", "--file", path])
    assert cause in capsys.readouterr().err
    assert not agent.model.requests
