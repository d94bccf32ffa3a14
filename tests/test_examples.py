import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# TensorFlow needs a process of its own, in which integrations/test_tensorflow.py runs its example.
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "tensorflow" not in path.name]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example(example, capsys):
    """Each checks its own result."""
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/operators.md",
        "docs/compat.md",
        "docs/operators/moe.md",
        "docs/operators/layers.md",
        "docs/streams.md",
    ],
)
def test_code_in_the_manual(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks))
    assert "y" in runpy.run_path(str(script))
