"""Building and loading the native runtime, and the agreement of its Python with its C."""

import ctypes
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from runtime.processes import finish, start

import terrazzo as tz
from terrazzo.host import abi, build, runtime, threads
from terrazzo.runtime.streams import cpu

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
needs_zig = pytest.mark.skipif(not build.zig_compiler(""), reason="needs ziglang")

PROGRAM = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
# It prints where the library came from, and a result of the library's.
SCRIPT = """\
import sys
sys.modules["ziglang"] = None
from terrazzo.host import runtime, threads
try:
    threads.set_num_threads(3)
    print("prebuilt" if "libterrazzo" in runtime.library()._name else "cached", threads.get_num_threads())
except ImportError as error:
    print(error)
"""


@pytest.fixture
def tree(tmp_path):
    """Return a bare copy of the package's C, and a function that starts SCRIPT on that copy."""
    ignored = shutil.ignore_patterns("libterrazzo-*", "verify", "bench", "integrations")
    package = shutil.copytree(Path(tz.__file__).parent, tmp_path / "terrazzo", ignore=ignored)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    return package / "host/native", lambda **more: start(script, TERRAZZO_CACHE=tmp_path / "cache", **more)


@needs_cc
def test_a_bare_tree_compiles_once_and_again_after_an_edit(tree, tmp_path):
    sources, launch = tree
    assert "needs a C compiler; put `cc` on PATH" in " ".join(finish(launch(PATH="")))
    assert [finish(each) for each in [launch(), launch()]] == [["cached", "3"]] * 2
    assert len(os.listdir(tmp_path / "cache/runtime")) == 1
    assert finish(launch(PATH="")) == ["cached", "3"]
    (sources / "allocator.c").write_text("#error a slip of the pen\n")
    assert "a slip of the pen" in " ".join(finish(launch()))


@needs_cc
def test_a_prebuilt_library_needs_no_compiler_until_its_sources_change(tree, tmp_path):
    sources, launch = tree
    (sources / "libterrazzo-stale.so").touch()
    subprocess.run([sys.executable, "-m", "terrazzo.host.build"], cwd=tmp_path, check=True)
    assert [path.name for path in sources.glob("*.so")] == [build.prebuilt_path().name]
    assert finish(launch(PATH="")) == ["prebuilt", "3"] and not (tmp_path / "cache").exists()
    with open(sources / "internal.h", "a") as header:
        header.write("\n")
    assert "compiler;" in finish(launch(PATH=""))


@needs_zig
@pytest.mark.parametrize("target", ["aarch64-linux-gnu.2.17", "aarch64-macos.12.0"])
def test_it_compiles_for_arm_where_tickets_are_released_and_acquired(target, tmp_path):
    command = [
        *build.zig_compiler(target),
        *build.FLAGS,
        "-Werror",
        "-S",
        "-Qunused-arguments",
    ]
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path), "ZIG_LOCAL_CACHE_DIR": str(tmp_path)}
    for source in build.sources():
        output = tmp_path / f"{source.stem}.s"
        subprocess.run([*command, source, "-o", output], check=True, env=environment)
        assert "__aarch64_" not in output.read_text()  # out-of-line atomics, which only a static library has
    assembly = (tmp_path / "streams.s").read_text()
    assert "ldar" in assembly.partition("tzrt_stream_has_reached:")[2][:600] and "stlr" in assembly


@needs_cc
@pytest.mark.parametrize(
    ("source", "name", "mirror"),
    [
        ("context.c", "tzrt_context", abi.Context),
        ("pool.c", "tzrt_pool", threads._Pool),
        ("streams.c", "tzrt_stream", cpu.NativeStream),
    ],
)
def test_python_has_the_layouts_and_the_constants_of_c(source, name, mirror):
    facts = {
        f"TZRT_{each}": getattr(abi, each)
        for each in ("MESSAGE_BYTES", "ERROR_RECORD_WORDS", "DEVICE_FAILED", "PYTHON_FAILED", "NOT_QUEUED")
    }
    facts |= {"TZRT_FORKED": abi.FORKED, "TERRAZZO_OUT_OF_MEMORY": 1 + abi.ERRORS.index(MemoryError)}
    for field, kind in mirror._fields_:
        facts[f"offsetof({name}, {field})"] = getattr(mirror, field).offset
        facts[f"sizeof((({name} *)0)->{field})"] = ctypes.sizeof(kind)
    checks = [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    text = "\n".join([f'#include "{build.SOURCES / source}"', *checks])
    subprocess.run(["cc", *build.FLAGS, "-fsyntax-only", "-xc", "-"], input=text, text=True, check=True)


def test_fastcall_patches_a_copy_of_the_slots_and_reports_failures():
    seen = []

    @PROGRAM
    def program(context, slots):
        seen.append(slots[:4])
        abi.Context.from_address(context).message = b"no such element"
        return 0 if slots[0] else 1 + abi.ERRORS.index(IndexError)

    entry = ctypes.cast(program, ctypes.c_void_p).value
    call = runtime.fastcall(entry, struct.pack("=4Q", 1, 2, 3, 4), [3, 0])
    assert call((2**64 - 8, 10)) == 0
    with pytest.raises(IndexError, match=r"^no such element$"):
        raise runtime.last_error(call(30, (0,)))
    assert seen == [[10, 2, 3, 2**64 - 8], [0, 2, 3, 30]]
    for wrong in ((), ((1,),), (1, 2), (1, (2, 3)), (1, (None,)), (1, 2, 3, None)):
        with pytest.raises(TypeError):
            call(*wrong)
    with pytest.raises(ValueError, match="only 4 slots"):
        runtime.fastcall(entry, bytes(32), [4])
    assert len(seen) == 2
