import os
import shutil
import sys
from pathlib import Path

import pytest
from runtime.processes import finish, run, start, write_script

import terrazzo as tz
from terrazzo.host import cache
from terrazzo.runtime.status import status

REPORT = 'print(counts_once(), status()["compilations"] > 0)\n'
COMPILED, FOUND = ["True", "True"], ["True", "False"]

# Root ignores permission bits until it gives up its capabilities.
OBEY_PERMISSIONS = """\
import ctypes
if os.geteuid() == 0:
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0
assert not any(os.access(each, os.W_OK, effective_ids=True) for each in sys.argv[1:])
"""


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A script, and the cache that three processes filled by running it at once."""
    home = tmp_path_factory.mktemp("filled")
    script = write_script(home, REPORT)
    processes = [start(script, TERRAZZO_CACHE=home / "cache") for _ in range(3)]
    assert [finish(process)[0] for process in processes] == ["True"] * 3
    return script, home / "cache"


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled[1], tmp_path / "cache")


def test_concurrent_processes_leave_whole_entries(filled, warm):
    assert len(entries(warm / "objects")) == 1
    assert not [path for path in entries(warm) if path.name.startswith(".")]
    assert run(filled[0], TERRAZZO_CACHE=warm) == FOUND


@pytest.mark.parametrize(("shelf", "expected"), [("objects", COMPILED), ("index", FOUND)])
def test_truncated_entries_are_replaced(filled, warm, shelf, expected):
    sizes = {path: path.stat().st_size for path in entries(warm / shelf)}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert run(filled[0], TERRAZZO_CACHE=warm) == expected
    assert {path.stat().st_size for path in entries(warm / shelf)} >= set(sizes.values())


def test_garbage_in_every_entry(filled, warm):
    for path in entries(warm):
        path.write_bytes(b"\x7fELF" * 100)
    assert run(filled[0], TERRAZZO_CACHE=warm) == COMPILED


@pytest.mark.parametrize("shelf", ["objects", "index"])
def test_any_damage_counts_as_absent(shelf, tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path))
    cache.write(shelf, "key", b"contents")
    assert cache.read(shelf, "key") == b"contents"
    path = tmp_path / shelf / "key"
    whole = path.read_bytes()
    path.with_name("other").write_bytes(whole)
    assert cache.read(shelf, "other") is None
    for position, byte in enumerate(whole):
        for damaged in (whole[:position], whole[:position] + bytes([byte ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            assert cache.read(shelf, "key") is None


def test_an_entry_that_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path))
    (tmp_path / "index/key").mkdir(parents=True)
    cache.write("index", "key", b"contents")
    assert cache.read("index", "key") is None
    assert not entries(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="gives up Linux's capabilities")
def test_a_read_only_folder_is_read_and_left_alone(warm, tmp_path):
    body = """
@tz.kernel
def fresh(out: tz.Tensor):
    out[0] = 7

out = np.zeros(1)
fresh[1](out)
print(out[0], status()["compilations"], status()["cache"]["writable"])
"""
    script, before = write_script(tmp_path, OBEY_PERMISSIONS + body), entries(warm)
    folders = [warm, *warm.iterdir()]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert run(script, *folders, TERRAZZO_CACHE=warm) == ["7.0", "1", "False"]
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert entries(warm) == before


def test_a_full_disk_leaves_no_drafts(tmp_path):
    fill_disk = """\
import resource
tz.get_num_threads()  # a tree without a prebuilt runtime needs room to compile one
os.environ["TERRAZZO_CACHE"] = sys.argv[1]
resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))
"""
    assert run(write_script(tmp_path, fill_disk + REPORT), tmp_path / "cache") == COMPILED
    assert not entries(tmp_path / "cache")


@pytest.mark.parametrize("below", ["", "folder"])
def test_a_path_that_is_a_file(below, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path / "file" / below))

    @tz.program
    def refuse():
        tz.require(False, f"ran below {below!r}")

    with pytest.raises(ValueError, match="ran below"):
        refuse()
    assert not status()["cache"]["writable"]
    assert (tmp_path / "file").read_text() == "mine"


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE", "~/kernels")
    assert cache.folder() == Path.home() / "kernels"
    monkeypatch.setenv("TERRAZZO_CACHE", "")
    assert "terrazzo" in cache.folder().parts


def test_the_package_key_stands_for_the_code_that_is_running(tmp_path):
    package = shutil.copytree(Path(tz.__file__).parent, tmp_path / "terrazzo")
    body = """
        from terrazzo.host.cache import package_key
        for path in sys.argv[1:]:
            time.sleep(0.02)  # file times are coarse
            with open(path, "a") as file:
                file.write("# upgraded")
        print(package_key())
    """
    script = write_script(tmp_path, body)
    before, during = run(script), run(script, package / "__main__.py")
    after = run(script)
    assert before != after != during != before
    assert run(script) == after


@pytest.mark.parametrize(
    ("platform", "xdg", "expected"),
    [
        ("linux", "", "/home/ada/.cache/terrazzo"),
        ("linux", "relative", "/home/ada/.cache/terrazzo"),
        ("linux", "/scratch", "/scratch/terrazzo"),
        ("darwin", "", "/home/ada/Library/Caches/terrazzo"),
    ],
)
def test_the_default_folder_is_the_platforms(platform, xdg, expected, monkeypatch):
    for name, value in {"TERRAZZO_CACHE": "", "HOME": "/home/ada", "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "platform", platform)
    assert cache.folder() == Path(expected)


def test_a_cache_that_cannot_be_written_is_reported_once(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path / "file" / "cache"))
    for key in ("first", "second"):
        cache.write("objects", key, b"contents")
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"cannot write to the cache in {tmp_path}" in record.message
