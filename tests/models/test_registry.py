import re
from pathlib import Path

from terrazzo.models.registry import ARCHITECTURES, MULTIMODAL


def test_the_manual_lists_exactly_the_registered_types():
    page = Path(__file__).parents[2] / "docs/reference/architectures.md"
    cells = [line.split("|")[2] for line in page.read_text().splitlines() if line.count("|") == 6]
    assert set(re.findall(r"`(\w+)`", "".join(cells[1:]))) == {*ARCHITECTURES, *MULTIMODAL}
