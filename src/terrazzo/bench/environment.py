"""The installation and the machine, for `terrazzo info` and the head of a benchmark report."""

import platform
from typing import Any

from rich.table import Table
from rich.text import Text

from terrazzo.formats import SCHEMES
from terrazzo.runtime.gpus.gpu import driver_status
from terrazzo.runtime.status import gpu_status, status
from terrazzo.version import package_version, terrazzo_version

EXTRAS = {
    "gpu": ("ziglang", "pyelftools", "msgpack"),
    "cuda": ("nvidia-cuda-nvcc",),
    "engine": ("tokenizers", "jinja2", "huggingface-hub"),
    "serve": ("fastapi", "uvicorn", "llguidance", "prometheus-client"),
    "models": ("torch", "transformers", "accelerate", "huggingface-hub"),
    "plot": ("matplotlib",),
}
PEERS = ("numpy", "torch", "openvino", "numkong")


def describe_environment() -> dict[str, Any]:
    """Describe the installation and the machine. Versions come from metadata, so no peer is imported."""
    runtime = status()
    return {
        "version": terrazzo_version(),
        "python": platform.python_version(),
        **{key: runtime[key] for key in ("llvm", "cpu", "path", "paths")},
        **{key: runtime[key] for key in ("threads", "allowed_cores", "pool", "numa", "cache")},
        **gpu_status(),
        "drivers": driver_status(),
        "schemes": list(SCHEMES),
        "extras": {extra: all(map(package_version, packages)) for extra, packages in EXTRAS.items()},
        "peers": {package: package_version(package) for package in PEERS},
    }


def environment_table(environment: dict[str, Any]) -> Table:
    cache = environment["cache"]
    access = "" if cache["writable"] else ", read-only"
    extras = (
        f"{extra}: " + ("installed" if installed else f'pip install ".[{extra}]"')
        for extra, installed in environment["extras"].items()
    )
    peers = (f"{package} {version or 'not installed'}" for package, version in environment["peers"].items())
    gpus = [
        f"{gpu['device']}: {gpu['name']} ({gpu['chip']}, {gpu['units']} compute units)"
        + ("" if gpu["supported"] else ", not supported")
        for gpu in environment["gpus"]
    ]
    toolchains = (f"{chip}: {tools or 'not installed'}" for chip, tools in environment["toolchains"].items())
    rows = {
        "Terrazzo": environment["version"],
        "Python": environment["python"],
        "LLVM": environment["llvm"],
        "CPU": environment["cpu"],
        "Path": f"{environment['path']} (this host runs {', '.join(environment['paths'])})",
        "Threads": f"{environment['threads']} of {environment['allowed_cores']} allowed cores",
        "Pool": environment["pool"],
        "NUMA": environment["numa"],
        "GPUs": "\n".join(gpus) or "none found",
        "Drivers": "\n".join(f"{vendor}: {text}" for vendor, text in environment["drivers"].items()),
        "Toolchains": "\n".join(toolchains),
        "Cache": f"{cache['folder']}\n{cache['entries']} entries, {cache['bytes'] / 1e6:.1f} MB{access}",
        "Schemes": ", ".join(environment["schemes"]),
        "Extras": "\n".join(extras),
        "Peers": "\n".join(peers),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, Text(str(value)))
    return table
