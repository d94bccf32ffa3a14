import re
from pathlib import Path

import pytest

from terrazzo.models.config import Config, Unsupported
from terrazzo.models.registry import ARCHITECTURES, MULTIMODAL, architecture_of


def test_the_manual_lists_exactly_the_registered_types():
    page = Path(__file__).parents[2] / "docs/reference/architectures.md"
    cells = [line.split("|")[2] for line in page.read_text().splitlines() if line.count("|") == 6]
    assert set(re.findall(r"`(\w+)`", "".join(cells[1:]))) == {*ARCHITECTURES, *MULTIMODAL}


@pytest.mark.parametrize(
    ("outer", "text"), [({"is_causal": False}, {}), ({}, {"final_logit_softcapping": 30.0})]
)
def test_a_setting_of_a_multimodal_model_is_refused_by_name(outer, text):
    with pytest.raises(Unsupported, match=next(iter(outer | text))):
        architecture_of(Config({"model_type": "gemma3", "text_config": text} | outer, "config.json"))
