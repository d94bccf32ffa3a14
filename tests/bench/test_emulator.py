import amd_assembly  # noqa: F401  (skips without the gpu extra)
import pytest
import typer

from terrazzo.bench import emulator


def test_a_row_is_measured_and_checked(monkeypatch, capsys):
    monkeypatch.setattr(emulator, "SHAPES", (((128, 128, 128), 0.14, 1),))
    row = emulator.measure("gfx950", (128, 128, 128), 1)
    assert row["error"] < 1e-5 and row["instructions"] > 100
    emulator.main(["gfx950"])
    assert "128x128x128" in capsys.readouterr().out


def test_an_unknown_chip_is_refused():
    with pytest.raises(typer.BadParameter, match="sm_90 is not one of gfx942"):
        emulator.main(["sm_90"])
