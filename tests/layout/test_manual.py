import doctest
from pathlib import Path

import terrazzo.layout

MANUAL = Path(__file__).parents[2] / "docs" / "layouts.md"


def test_the_examples_run():
    # A closing fence would be read as expected output.
    text = MANUAL.read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, MANUAL.name, str(MANUAL), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0


def test_every_public_name_is_documented():
    text = MANUAL.read_text()
    assert [name for name in terrazzo.layout.__all__ if f"`{name}" not in text] == []
