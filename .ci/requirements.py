"""Print every requirement in pyproject.toml, those of the extras included, as a requirements file."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if not requirement.startswith(f"{project['name']}["):
        print(requirement)
