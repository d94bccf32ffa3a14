"""The manual and the examples: their code runs, their links resolve, and every public name is documented.

CONTRIBUTING.md says what each kind of fenced block in a page means.
"""

import doctest
import functools
import importlib
import inspect
import io
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import tiers

import terrazzo as tz
from terrazzo.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
TUTORIAL = sorted((DOCS / "tutorial").glob("*.md"))
SLOW_PAGES = ("8-ship", "pytorch")
# TensorFlow needs a process of its own, in which integrations/tensorflow_device/ runs its page and example.
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "tensorflow" not in path.name]
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    file: str
    text: str


def blocks_of(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


def name_of(page):
    return str(page.relative_to(ROOT))


def save(block):
    """Appends a titled block to the reader's file, or checks that it quotes the repository's."""
    if (ROOT / block.file).exists():
        assert " ".join(block.text.split()) in " ".join((ROOT / block.file).read_text().split())
    else:
        with open(block.file, "a") as file:
            file.write(f"\n\n{block.text}" if file.tell() else block.text)


def run_command(line):
    """The exit status and the output of `python FILE` or `terrazzo ...`, run in this process."""
    program, *arguments = shlex.split(line.replace("\\\n", ""), comments=True)
    status, output = 0, io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        try:
            if program == "terrazzo":
                main(arguments)
            else:
                assert program == "python"
                runpy.run_path(*arguments, run_name="__main__")
        except SystemExit as exit:
            status = exit.code
    return status, output.getvalue().replace(f"{Path.cwd()}/", "")


def run_console(text):
    for line, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        status, output = run_command(line)
        assert status == int(line.partition("# exits with ")[2] or 0), output
        if line.startswith("terrazzo"):  # addresses and counts follow the compiler's every change
            shown, output = (re.sub(r"0x[0-9a-f]+|\b\d[\d,.]*", "N", each) for each in (shown, output))
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, output, flags), f"{line} printed:\n{output}"


def run_page(page):
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page)):
        if block.file:
            save(block)
        elif block.language == "python":
            script = Path(f"block_{number}.py").resolve()  # kernels need their source in a file
            script.write_text(block.text)
            exec(compile(block.text, script, "exec"), names)
        elif block.language == "pycon":
            session = doctest.DocTestParser().get_doctest(block.text, names, page.name, str(page), 0)
            assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False)[0] == 0
            names.update(session.globs)
        elif block.language == "console":
            run_console(block.text)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[tiers.slow] if page.stem in SLOW_PAGES else [])
        for page in PAGES
        if page.stem != "tensorflow"
        and any(block.file or block.language in ("python", "pycon", "console") for block in blocks_of(page))
    ],
)
def test_page_runs(page, readers_folder):
    for earlier in TUTORIAL[: TUTORIAL.index(page)] if page in TUTORIAL else ():
        for block in blocks_of(earlier):
            if block.file:
                save(block)
    run_page(page)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example(example, capsys):
    """Each checks its own result."""
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^ )]+)\)", re.sub(r"`.*?`", "", prose_of(page))):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{name_of(page)}: {link}")
    assert broken == []


def test_paths_in_the_manual_exist():
    """A path starts at the root, or at a package of `src/terrazzo`. `bundle/build` is output."""
    package = ROOT / "src/terrazzo"
    homes = {each.name: package for each in package.iterdir() if each.is_dir()}
    homes |= dict.fromkeys(("src", "tests", "examples", "docs"), ROOT)
    missing = [
        f"{name_of(page)}: {top}/{rest}"
        for page in PAGES
        for top, rest in re.findall(r"[` ](\w+)/([a-z0-9_./]*)[` :]", page.read_text())
        if top in homes and not (homes[top] / top / rest).exists() and not rest.startswith("build/")
    ]
    assert missing == []


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))


def public_objects(module):
    return {name: getattr(module, name) for name in module.__all__}


@functools.cache
def documented_objects():
    """By id, all that the API pages render with `::: path`, which covers a package, or name as `tz.NAME`."""
    text = "".join(page.read_text() for page in (DOCS / "reference/api").glob("*.md"))
    found = [getattr(tz, name) for name in re.findall(r"`tz\.([a-z]\w+)`", text)]
    for path in re.findall(r"^::: ([\w.]+)", text, re.MULTILINE):
        if "tensorflow" not in path:
            found.append(value := pkgutil.resolve_name(path))
            found += public_objects(value).values() if inspect.ismodule(value) else ()
    return {id(value): value for value in found}


@pytest.mark.parametrize(
    "package",
    [
        "terrazzo",
        "terrazzo.formats",
        "terrazzo.layout",
        "terrazzo.ops",
        "terrazzo.runtime",
        "terrazzo.verify",
        "terrazzo.integrations.distributed",
        "terrazzo.integrations.torch",
        "terrazzo.integrations.transformers",
    ],
)
def test_public_names_are_in_the_reference(package):
    public = public_objects(importlib.import_module(package))
    assert [name for name, value in public.items() if id(value) not in documented_objects()] == []
    assert [name for name, value in public.items() if not has_docstring(value)] == []


def has_docstring(value):
    """A dataclass or a named tuple without one is given its signature."""
    text = value.__doc__ or ""
    return bool(text) and not (inspect.isclass(value) and text.startswith(f"{value.__name__}("))


@pytest.mark.parametrize("library", ["aiter", "fbgemm"])
def test_adapters_are_in_the_reference(library):
    """Their own libraries document them; compat/test_table.py checks the signatures that the page lists."""
    text = (DOCS / "reference/compat.md").read_text()
    names = importlib.import_module(f"terrazzo.compat.{library}").__all__
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
