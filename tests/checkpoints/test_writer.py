import errno
import os
from pathlib import Path

import pytest

from terrazzo.checkpoints.writer import staged

CHECKPOINT = ("config.json", "model.safetensors", "tokenizer.json")


def fill(folder: Path, names=CHECKPOINT, text="old") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder: Path) -> dict[str, str | None]:
    return {str(p.relative_to(folder)): p.read_text() if p.is_file() else None for p in folder.rglob("*")}


def write(output: Path, source: Path, *, force: bool) -> None:
    with staged(output, force=force, source=source) as folder:
        fill(folder, ["config.json"], "new")


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "models" / "source")


@pytest.mark.parametrize(("existing", "force"), [(None, False), ((), False), (CHECKPOINT, True)])
def test_writes_whole_and_leaves_no_scratch(tmp_path, source, existing, force):
    output = tmp_path / "deep" / "output"
    if existing is not None:
        fill(output, existing)
    write(output, source, force=force)
    assert contents(output.parent) == {"output": None, "output/config.json": "new"}


@pytest.mark.parametrize(
    ("existing", "force", "message"),
    [
        (CHECKPOINT, False, "--force"),
        (["thesis.tex"], True, "thesis.tex"),
        (["config.json"], True, "not a checkpoint"),
        ([*CHECKPOINT, "runs/notes.model"], True, "runs/notes.model"),
    ],
)
def test_keeps_what_is_there(tmp_path, source, existing, force, message):
    output = fill(tmp_path / "output", existing)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        write(output, source, force=force)
    assert contents(tmp_path) == before


def test_force_never_replaces_the_source(tmp_path, source):
    (tmp_path / "alias").symlink_to(source)
    links = fill(tmp_path / "links", ())
    (links / "model.safetensors").symlink_to(source / "model.safetensors")
    before = contents(tmp_path)
    for output, origin in [
        (source, source),
        (source.parent, source),
        (tmp_path / "alias", source),
        (source, links),
    ]:
        with pytest.raises(ValueError, match="holds the source"):
            write(output, origin, force=True)
    assert contents(tmp_path) == before


def test_interruption_keeps_the_old_checkpoint(tmp_path, source):
    output = fill(tmp_path / "output")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), staged(output, force=True, source=source) as folder:
        fill(folder, text="new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def test_old_checkpoint_stays_until_the_disk_has_taken_the_new(tmp_path, source, monkeypatch):
    def refuse(file):
        raise OSError(errno.EDQUOT, "over quota")

    output = fill(tmp_path / "output")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="over quota"):
        write(output, source, force=True)
    assert contents(tmp_path) == before


def test_folder_that_appears_meanwhile_is_kept(tmp_path, source):
    output = tmp_path / "output"
    with pytest.raises(FileExistsError), staged(output, force=False, source=source):
        fill(output)
    assert contents(output) == dict.fromkeys(CHECKPOINT, "old")
