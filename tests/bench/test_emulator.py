import json

import amd_assembly  # noqa: F401  (skips without the gpu extra)
import pytest
import typer
from typer.testing import CliRunner

from terrazzo.bench import emulator
from terrazzo.cli import app


def test_a_row_is_measured_and_checked(monkeypatch, capsys):
    monkeypatch.setattr(emulator, "SHAPES", (((128, 128, 128), 0.14, 1),))
    row = emulator.measure("gfx950", (128, 128, 128), 1)
    assert row["error"] < 1e-5 and row["instructions"] > 100
    emulator.main(["gfx950"])
    assert "128x128x128" in capsys.readouterr().out
    emulator.main(["gfx950"], as_json=True)
    [row] = json.loads(capsys.readouterr().out)
    report = json.loads(CliRunner().invoke(app, ["bench", "--emulator", "gfx950", "--json"]).stdout)
    assert report["rows"][0].keys() == row.keys() and report["goals"][0]["target"] == "0.14 s"


def test_an_unknown_chip_is_refused():
    with pytest.raises(typer.BadParameter, match="sm_30 is not one of gfx942"):
        emulator.main(["sm_30"])
