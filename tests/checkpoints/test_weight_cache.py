import errno
import mmap
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiers
from safetensors.numpy import save_file

import terrazzo as tz
from terrazzo.checkpoints import reader, weight_cache
from terrazzo.checkpoints.quantizing import Quantized, target_for
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weight_cache import LIMIT_VARIABLE, Wanted, mapped_weights
from terrazzo.checkpoints.weights import Weight
from terrazzo.formats import get_scheme
from terrazzo.host import cache, numa, threads
from terrazzo.host.provider import use_target
from terrazzo.host.tensors import as_dtype, opaque_dtype
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS

SHAPE = 136, 160
ENTRY_BYTES = 4 * SHAPE[0] * SHAPE[1]


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    """An empty folder for weights, beside the usual one for compiled code."""
    monkeypatch.setattr(weight_cache, "shelf", lambda: tmp_path / "weights")
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
    return tmp_path / "weights"


def publish(folder, seed=0):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    matrix = np.random.default_rng(seed).standard_normal(SHAPE, np.float32)
    save_file({"w.weight": matrix}, folder / "model.safetensors")
    return matrix


def load(folder, scheme=None, shard=None, is_for_int8=False):
    checkpoint = folder if isinstance(folder, Checkpoint) else Checkpoint(folder)
    weight = Weight(((checkpoint.values["w.weight"],),))
    if scheme:
        weight = Quantized.of("w.weight", weight, target_for(get_scheme(scheme), [SHAPE[1]]))
    wanted = Wanted(weight, shard, is_for_int8=is_for_int8)
    return mapped_weights(checkpoint, {f"w {shard}": wanted})[f"w {shard}"]


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


@pytest.mark.parametrize("scheme", ["fp8-block128", pytest.param("nvfp4", marks=tiers.slow)])
def test_a_second_load_reads_nothing_and_gives_the_same(tmp_path, scheme):
    expected = tz.quantize(publish(tmp_path / "a"), scheme).dequantize()
    first = load(tmp_path / "a", scheme)
    with mock.patch.object(Weight, "read", side_effect=AssertionError):
        second = load(tmp_path / "a", scheme)
    assert second.is_packed and np.array_equal(first.dequantize(), second.dequantize())
    np.testing.assert_allclose(second.dequantize(), expected, rtol=1e-6)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux places memory by node")
@pytest.mark.parametrize(("limit", "free"), [("", 1 << 40), ("", 2 * ENTRY_BYTES), ("0", 1 << 40)])
def test_on_several_nodes_weights_are_copied(tmp_path, monkeypatch, limit, free):
    matrix, cpus = publish(tmp_path / "a"), frozenset(os.sched_getaffinity(0))
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    monkeypatch.setattr(numa, "plan", lambda: numa.Plan({0: cpus, 1: cpus}))
    monkeypatch.setattr(numa, "free_memory", lambda: free)
    monkeypatch.setattr(numa, "_MIN_PAGES_PER_PART", 4096 / mmap.PAGESIZE)
    with mock.patch.object(threads, "bind_to_nodes") as bind:
        for _ in range(2):
            loaded = load(tmp_path / "a")
            assert np.array_equal(loaded, matrix) and not loaded.flags.writeable
            assert is_mapped(loaded) and str(tmp_path) not in Path("/proc/self/maps").read_text()
    bind.assert_called_with((cpus, cpus))


def test_each_shard_scheme_and_layout_has_its_own_entry(tmp_path, shelf):
    matrix = publish(tmp_path / "a")
    for _ in range(2):
        assert np.array_equal(load(tmp_path / "a"), matrix)
        assert np.array_equal(load(tmp_path / "a", shard=([range(8, 16)], None)), matrix[8:16])
        assert load(tmp_path / "a", "fp8-block128").scheme == "fp8-block128"
        with mock.patch.object(weight_cache, "layout_for", return_value=("another", ())):
            load(tmp_path / "a")
    assert len(list(shelf.iterdir())) == 4


@tiers.slow
def test_weights_that_were_rounded_for_vnni_are_not_taken_without_it(tmp_path):
    """Two such hosts may share a cache. A weight's product with itself is the likeliest sum to overflow."""
    matrix, machine = publish(tmp_path / "a"), host_target().machine
    for path in (EXTENDED_PATHS["avx2-vnni"], PATHS["avx2"]):
        with use_target(path.on(machine)):
            w = load(tmp_path / "a", "fp8-block128", is_for_int8=True)
            result = tz.ops.linear(matrix[:2], w, precision="int8")
        np.testing.assert_allclose(result, matrix[:2].astype(float) @ matrix.T, atol=3)


def test_loaded_weights_outlive_the_checkpoint_and_the_entry(tmp_path, shelf):
    matrix, loaded = publish(tmp_path / "a"), load(tmp_path / "a")
    os.truncate(tmp_path / "a/model.safetensors", 0)
    next(shelf.iterdir()).unlink()
    assert is_mapped(loaded) and not loaded.flags.writeable and np.array_equal(loaded, matrix)


def test_a_write_in_place_is_seen_though_size_and_date_are_kept(tmp_path, shelf):
    matrix, file = publish(tmp_path / "a"), tmp_path / "a/model.safetensors"
    old, before = load(tmp_path / "a"), file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        with file.open("r+b") as stream:
            stream.seek(-4, os.SEEK_END)
            stream.write(np.float32(7).tobytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (load(tmp_path / "a")[-1, -1], old[-1, -1]) == (7, matrix[-1, -1])
    assert len(list(shelf.iterdir())) == 1


def test_a_checkpoint_that_changes_while_it_is_read_is_not_kept(tmp_path, shelf):
    publish(tmp_path / "a")
    checkpoint = Checkpoint(tmp_path / "a")
    os.utime(tmp_path / "a/model.safetensors", (1, 1))
    with pytest.raises(ValueError, match=r"model\.safetensors changed while it was read"):
        load(checkpoint)
    assert not list(shelf.iterdir())


def test_a_new_file_with_a_coarse_clock_is_mapped_but_not_kept(tmp_path, shelf):
    publish(tmp_path / "a")
    with mock.patch.object(reader, "version_of", return_value=(1, 2, 3, 5 * 10**9)):
        for now, entries in ((6, 0), (8, 1)):
            with mock.patch.object(weight_cache.time, "time_ns", return_value=now * 10**9):
                assert is_mapped(load(tmp_path / "a")) and len(list(shelf.iterdir())) == entries


@pytest.mark.parametrize("keep", [0, 20, ENTRY_BYTES // 2, ENTRY_BYTES + 50])
def test_a_damaged_entry_is_written_again(tmp_path, shelf, keep):
    matrix = publish(tmp_path / "a")
    load(tmp_path / "a")
    (entry := next(shelf.iterdir())).chmod(0o600)
    os.truncate(entry, keep)
    assert np.array_equal(load(tmp_path / "a"), matrix) and entry.stat().st_size > ENTRY_BYTES + 50


def test_another_release_writes_its_own(tmp_path):
    publish(tmp_path / "a")
    load(tmp_path / "a")
    reading = mock.patch.object(Weight, "read", autospec=True, side_effect=Weight.read)
    with mock.patch.object(cache, "package_key", return_value="another"), reading as read:
        load(tmp_path / "a")
    assert read.called


def test_the_entries_unused_for_longest_make_room(tmp_path, shelf, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(2.5 * ENTRY_BYTES / 2**30))
    entries = []
    for age, name in enumerate("ab"):
        publish(tmp_path / name), load(tmp_path / name)
        entries += set(shelf.iterdir()) - set(entries)
        os.utime(entries[-1], (age, age))
    load(tmp_path / "a")
    publish(tmp_path / "c"), load(tmp_path / "c")
    assert [each.exists() for each in entries] == [True, False] and len(list(shelf.iterdir())) == 2


def test_entries_of_removed_checkpoints_and_old_drafts_go(tmp_path, shelf):
    publish(tmp_path / "a"), load(tmp_path / "a")
    (tmp_path / "a/model.safetensors").unlink()
    (shelf / ".growing").touch(), (shelf / ".abandoned").touch()
    os.utime(shelf / ".abandoned", (1, 1))
    gone = set(shelf.iterdir()) - {shelf / ".growing"}
    publish(tmp_path / "b"), load(tmp_path / "b")
    assert not gone & set(shelf.iterdir()) and (shelf / ".growing").exists()


@pytest.mark.parametrize("obstacle", ["limit", "full", "no folder", "off"])
def test_without_the_cache_weights_are_read_into_memory(tmp_path, shelf, monkeypatch, caplog, obstacle):
    matrix = publish(tmp_path / "a")
    if obstacle == "full":
        monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    elif obstacle == "no folder":
        shelf.touch()
    else:
        monkeypatch.setenv(LIMIT_VARIABLE, "0" if obstacle == "off" else "1e-6")
    loaded = load(tmp_path / "a")
    assert np.array_equal(loaded, matrix) and not is_mapped(loaded) and not list(shelf.glob("*"))
    assert ("read into memory" in caplog.text) == (obstacle != "off")


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_bad_limit_is_named(tmp_path, monkeypatch, text):
    publish(tmp_path / "a")
    monkeypatch.setenv(LIMIT_VARIABLE, text)
    with pytest.raises(ValueError, match=f"{LIMIT_VARIABLE} is '{text}'"):
        load(tmp_path / "a")


def test_only_an_exact_opaque_dtype_stands_for_a_narrow_type():
    assert as_dtype(opaque_dtype(tz.bfloat16), "x") is tz.bfloat16
    for fields in ([("bfloat16", "u4")], [("bfloat16", "u2"), ("more", "u2")], [("float32", "u4")]):
        with pytest.raises(TypeError):
            as_dtype(np.dtype(fields), "x")
