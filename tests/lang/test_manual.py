import re
from pathlib import Path

import numpy as np
from lang.generated import load_source

import terrazzo as tz

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
USES_THE_ATOM = """
@tz.kernel
def double(x):
    x[tz.lanes(0, 16)] = PADDUSB(x[tz.lanes(0, 16)], x[tz.lanes(0, 16)])
    x[tz.lanes(16, 16)] = add_saturated(x[tz.lanes(16, 16)], x[tz.lanes(16, 16)])
"""


def test_the_examples_run(tmp_path):
    names = load_source(tmp_path, "".join(re.findall(r"(?s)```python\n(.*?)```", MANUAL)) + USES_THE_ATOM)
    assert names["out"].tolist() == [[row] * 300 for row in range(3)]
    x = np.array([100, 200] * 16, np.uint8)
    names["double"][1](x)
    assert x.tolist() == [200, 255] * 16


def test_the_table_has_every_name_of_the_language():
    listed = set(re.findall(r"`(\w+)`", MANUAL.partition("## Names")[2]))
    defined_in = {name: getattr(vars(tz).get(name), "__module__", "") for name in tz.__all__}
    ours = {name for name, module in defined_in.items() if module.startswith("terrazzo.lang.")}
    assert ours <= listed <= set(tz.__all__)
