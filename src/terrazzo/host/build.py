"""Compiles the native runtime, native/*.c, into a shared library.

The wheel's build hook and a source tree's first use share this recipe. The hook runs the file alone, so it
imports only the standard library. `python -m terrazzo.host.build` leaves the library in the source tree.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    "-fasynchronous-unwind-tables",  # which SYCL's exceptions need, to pass through our frames
    *("-Wall", "-Wextra", "-Wno-unused-parameter"),
)
OLDEST_GLIBC, OLDEST_MACOS = "2.17", "12.0"


def sources() -> list[Path]:
    """Return the runtime's translation units."""
    return sorted(SOURCES.glob("*.c"))


def prebuilt_path() -> Path:
    """Return where the library for these sources and this platform is, if it was built ahead of time."""
    files = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    key = hashlib.sha256(b"\0".join([*files, repr((FLAGS, sys.platform, platform.machine())).encode()]))
    return SOURCES / f"libterrazzo-{key.hexdigest()[:16]}.so"


def zig_target() -> str:
    """Return zig's name for the oldest system, and the plainest CPU, of this machine's kind."""
    architecture = platform.machine().replace("arm64", "aarch64")
    if sys.platform == "darwin":
        return f"{architecture}-macos.{OLDEST_MACOS}"
    return f"{architecture}-linux-{f'gnu.{OLDEST_GLIBC}' if platform.libc_ver()[0] == 'glibc' else 'musl'}"


def zig_compiler(target: str) -> list[str] | None:
    """Return the command of the C compiler inside ziglang, or None if that package is absent."""
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return [str(Path(package.origin).with_name("zig")), "cc", "-target", target, "-s"]


def compile_with(compiler: Sequence[str]) -> bytes:
    """Return the library that a C compiler makes. Raise OSError, with the compiler's output, if it fails."""
    # Mach-O binds a library to its own symbols by default.
    binding = [] if sys.platform == "darwin" else ["-pthread", "-Wl,-Bsymbolic"]
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
        output, units = Path(folder, "libterrazzo.so"), [path.name for path in sources()]
        result = subprocess.run(
            [*compiler, *FLAGS, "-shared", *units, *binding, "-ldl", "-o", output],
            cwd=SOURCES,  # so that no path finds its way into the library
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if result.returncode:
            raise OSError(result.stderr.decode(errors="replace").strip() or f"status {result.returncode}")
        return output.read_bytes()


def compile_library() -> bytes:
    """Return the library for this machine, compiled by `cc`, or by ziglang if no `cc` can do it."""
    cc, failures = shutil.which("cc"), []
    for compiler in filter(None, [cc and [os.path.abspath(cc)], zig_compiler(zig_target())]):
        try:
            return compile_with(compiler)
        except OSError as error:
            failures.append(f"{compiler[0]} failed: {error}")
    raise ImportError(
        "Terrazzo's native runtime is not built for these sources, and needs a C compiler; put `cc` on PATH, "
        "or run `pip install .` in the Terrazzo checkout" + "".join(f"\n{each}" for each in failures)
    )


def store_prebuilt(library: bytes) -> None:
    """Leave the library in the source tree, in place of any that was built from other sources."""
    path = prebuilt_path()
    for old in SOURCES.glob("libterrazzo-*"):
        old.unlink()
    (draft := path.with_suffix(".draft")).write_bytes(library)
    draft.replace(path)


if __name__ == "__main__" and not prebuilt_path().exists():
    store_prebuilt(compile_library())
