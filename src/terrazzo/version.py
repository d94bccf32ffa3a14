"""Versions of Terrazzo and of other packages, found without importing them."""

import tomllib
from importlib import metadata
from pathlib import Path


def package_version(package: str) -> str | None:
    """Return the installed version of `package`, or None."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def terrazzo_version() -> str:
    """Return the installed version, or that of the source tree if Terrazzo runs from one uninstalled."""
    if installed := package_version("terrazzo"):
        return installed
    project = Path(__file__).parents[2] / "pyproject.toml"
    return tomllib.loads(project.read_text())["project"]["version"] if project.is_file() else "unknown"
