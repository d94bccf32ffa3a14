"""The hub's client is real; its three calls to the server are mocked."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import _snapshot_download, constants
from huggingface_hub.errors import OfflineModeIsEnabled
from integrations import tiny_models as tiny
from typer.testing import CliRunner

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.cli import app
from terrazzo.integrations.transformers import load_model

NAME = "someone/model"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository's folder at each revision. Its attribute `is_online` cuts the connection."""
    folders = {commit: tmp_path / commit for commit in COMMITS.values()}
    state = SimpleNamespace(is_online=True, **{name: folders[commit] for name, commit in COMMITS.items()})

    def repo_info(self, repo_id, revision, **options):
        if not state.is_online:
            raise OfflineModeIsEnabled
        if repo_id != NAME or revision not in COMMITS:
            raise RuntimeError("404")
        return SimpleNamespace(sha=COMMITS[revision])

    def list_repo_tree(self, revision, **options):
        return [huggingface_hub.RepoFile(path=f.name, size=1, oid="0") for f in folders[revision].iterdir()]

    def download(repo_id, filename, revision, cache_dir, **options):
        snapshot = Path(cache_dir, "models--someone--model", "snapshots", revision)
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(folders[revision] / filename, snapshot)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", list_repo_tree)
    monkeypatch.setattr(_snapshot_download, "hf_hub_download", download)
    return state


def test_only_the_indexed_shards_are_downloaded(hub):
    wanted = {file.name for file in tiny.save_model(hub.main, shard_size="500KB").iterdir()}
    for unwanted in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "model.gguf"):
        (hub.main / unwanted).touch()
    assert {file.name for file in Checkpoint(NAME).folder.iterdir()} == wanted
    with pytest.raises(OSError, match=r"someone/typo is not a folder.*404"):
        Checkpoint("someone/typo")


def test_a_revision_picks_the_weights(hub, tmp_path):
    tiny.save_model(hub.main)
    tiny.save_model(hub.v1, num_hidden_layers=1, shard_size="300KB")
    expected = tiny.stored_tensors(hub.v1)["model.norm.weight"].float()
    for revision in ("v1", COMMITS["v1"]):
        assert torch.equal(load_model(NAME, revision=revision).model.norm.weight, expected)
    result = CliRunner().invoke(app, ["quantize", NAME, "--revision", "v1", "-o", str(tmp_path / "fp8")])
    assert "7 in fp8-block128" in result.stdout

    with pytest.raises(OSError, match="revision 'v2' could not be downloaded"):
        Checkpoint(NAME, revision="v2")
    with pytest.raises(ValueError, match="only hub models have revisions"):
        Checkpoint(hub.v1, revision="v1")


def test_offline_the_cache_needs_only_what_is_read(hub, caplog):
    (tiny.save_model(hub.main) / "LICENSE").write_text("terms")
    snapshot = Checkpoint(NAME).folder
    hub.is_online = False
    (snapshot / "LICENSE").unlink()
    assert Checkpoint(NAME).folder == snapshot
    assert not caplog.records

    (snapshot / "generation_config.json").unlink()
    Checkpoint(NAME)
    assert f"the cached {NAME} lacks generation_config.json" in caplog.text
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        Checkpoint(NAME)


def test_a_repository_of_gguf_is_named(hub):
    hub.main.mkdir()
    (hub.main / "model-Q8_0.gguf").touch()
    with pytest.raises(ValueError, match=f"{NAME} holds GGUF weights"):
        Checkpoint(NAME)
