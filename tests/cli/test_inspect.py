import json

import pytest
from amd_assembly import assemble
from typer.testing import CliRunner

from terrazzo.cli import app

BODY = "again:\nv_mov_b32 v2, 1\ns_cbranch_scc1 again\ns_endpgm\n.type helper,@function\nhelper:\ns_nop 3"


@pytest.fixture
def inspect(tmp_path):
    def run(*options, damage=lambda binary: binary):
        path = tmp_path / "k.co"
        path.write_bytes(damage(assemble(BODY, "gfx950", "scale", arguments="* 4", lds=512, agprs=8)))
        return CliRunner().invoke(app, ["inspect", str(path), *options], catch_exceptions=False)

    return run


def test_json_lists_kernels_arguments_and_resources(inspect):
    found = json.loads(inspect("--json").stdout)
    (kernel,), (helper,) = found["kernels"], found["functions"]
    assert (kernel["name"], kernel["chip"], helper["name"]) == ("scale", "gfx950", "helper")
    assert (
        kernel["resources"].items() >= {"VGPRs": 128, "AGPRs": 8, "LDS bytes": 512, "wave size": 64}.items()
    )
    arguments = [(each["offset"], each["size"], each["kind"]) for each in kernel["arguments"]]
    assert arguments == [(0, 8, "global_buffer"), (8, 4, "by_value")]
    assert "instructions" not in kernel


def test_the_disassembly_has_addresses_and_branch_targets(inspect):
    start = json.loads(inspect("--json").stdout)["kernels"][0]["address"]
    lines = inspect("-d", "--kernel", "scale").stdout.splitlines()
    assert lines[0] == f"kernel scale (gfx950, 20 bytes at {start:#x})"
    assert f"> {start:#x}: v_mov_b32_e32 v2, 1" in lines
    assert any(
        line.startswith(f"  {start + 4:#x}: s_cbranch") and line.endswith(f"{start:#x}") for line in lines
    )
    assert "function helper" not in "".join(lines)


def test_a_name_cannot_control_the_terminal(inspect):
    assert "kernel \\x1b[2Je" in inspect(damage=lambda binary: binary.replace(b"scale", b"\x1b[2Je")).stdout


@pytest.mark.parametrize(
    ("options", "size", "message"),
    [
        (["--kernel", "other"], None, "no kernel or function 'other'"),
        (["--chip", "gfx942"], None, "has code objects for gfx950"),
        ([], 300, "truncated or damaged"),
    ],
)
def test_bad_input_gives_status_2(inspect, options, size, message):
    result = inspect(*options, damage=lambda binary: binary[:size])
    assert result.exit_code == 2 and message in result.stderr
