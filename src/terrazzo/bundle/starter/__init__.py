"""`terrazzo build --init`: a small project that builds as it is."""

import re
from pathlib import Path
from string import Template

from terrazzo.targets.registry import CHIPS


def start_project(folder: Path) -> list[Path]:
    """Write the starter project, and return its files. No existing file is replaced."""
    templates = {folder / each.stem: each for each in sorted(Path(__file__).parent.glob("*.in"))}
    if present := [path for path in templates if path.exists() or path.is_symlink()]:
        raise FileExistsError(f"{present[0]} already exists; start the project in another folder")
    name = "-".join(re.findall(r"[a-z][a-z0-9]*", folder.resolve().name.lower()))[:64].rstrip("-")
    fields = {"name": name if len(name) > 1 else "my-kernels", "gpus": ", ".join(CHIPS)}
    folder.mkdir(parents=True, exist_ok=True)
    for path, template in templates.items():
        path.write_text(Template(template.read_text()).substitute(fields))
    return list(templates)
