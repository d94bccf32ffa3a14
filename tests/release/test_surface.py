"""Code that was written against a release still runs."""

import ast
import json
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest
from bundle_support import terrazzo
from release import artifacts, surface
from tiers import slow

from terrazzo.bundle.prebuilt import variant_key
from terrazzo.host.binder import Constant
from terrazzo.ops.fused_moe.operands import ACTIVATIONS, Activation, Variant
from terrazzo.verify.amd.isa.code_object import read_code_object


@pytest.fixture(params=artifacts.RELEASES, ids=lambda release: release.name)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


def broken(old, new, breaks):
    return [
        f"{name} {reason}"
        for name, entry in old.items()
        for reason in (breaks(entry, new[name]) if name in new else ["is gone"])
    ]


@pytest.mark.parametrize("needs_tensorflow", [False, True])
def test_public_names_keep_their_signatures_and_members(released, needs_tensorflow):
    if needs_tensorflow and not find_spec("tensorflow"):
        pytest.skip("needs tensorflow")
    old = {
        path: each for path, each in released["python"].items() if ("tensorflow" in path) == needs_tensorflow
    }
    new = {}
    for path in old:
        try:
            found = surface.find(path)
        except (ImportError, AttributeError) as error:
            print(f"{path}: {error}")
        else:
            new[path] = surface.describe(found)
    assert old
    assert broken(old, new, surface.breaks) == []


def test_commands_keep_their_flags_and_arguments(released):
    assert broken(released["commands"], surface.commands(), surface.command_breaks) == []


def test_torch_operators_keep_their_schemas(released):
    assert broken(released["torch operators"], surface.torch_operators(), surface.signature_breaks) == []


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_modules_still_run_as_scripts(released, monkeypatch, capsys):
    """Most are long benchmarks, so `--help` stands for a run."""
    for module in released["scripts"]:
        monkeypatch.setattr(sys, "argv", [module, "--help"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module(module, run_name="__main__")
        assert stop.value.code == 0 and "Usage" in capsys.readouterr().out, module


_UNDER_SETTINGS = """
import numpy as np, terrazzo as tz

@tz.kernel
def probe(out: tz.Tensor, mark: tz.Const[int]):
    out[0] = mark
    out[1] = tz.target().name == "generic"

out, tuned = np.zeros(2, np.int32), tz.autotune({"mark": [7, 8]}, reference=lambda: np.int32([8, 1]))(probe)
tuned[1](out)
print([*out.tolist(), tz.get_num_threads()])
"""


def test_environment_variables_keep_their_effects(tmp_path):
    (tmp_path / "probe.py").write_text(_UNDER_SETTINGS)
    settings = {"CACHE": str(tmp_path / "cache"), "CPU": "generic", "NUM_THREADS": "3", "AUTOTUNE": "off"}
    environment = os.environ | {f"TERRAZZO_{name}": value for name, value in settings.items()}
    printed = subprocess.check_output([sys.executable, tmp_path / "probe.py"], env=environment)
    untuned_mark, is_generic, threads = ast.literal_eval(printed.decode())
    assert (untuned_mark, is_generic, threads) == (7, 1, 3)
    assert any(each.is_file() for each in (tmp_path / "cache").rglob("*"))


@pytest.mark.parametrize(("mode", "mark"), [("off", 1), ("on", 2), ("operators", 2)])
def test_every_mode_of_tuning_is_accepted(mode, mark, monkeypatch):
    monkeypatch.setenv("TERRAZZO_AUTOTUNE", mode)
    assert artifacts.tune(right=2)[0] == mark


def test_the_operators_keep_their_c_functions(released):
    """C passes arguments by position, and `rollback` refuses a build with others, so none may be added."""
    now = artifacts.c_functions(artifacts.library_header())
    assert {kernel: now.get(kernel) for kernel in released["C functions"]} == released["C functions"]


@slow
def test_the_operators_keep_their_default_variants(released, tmp_path):
    """C names a variant by the text of its constants."""
    terrazzo("build", "--ops", "all", "--targets", "generic", "-o", tmp_path)
    now = artifacts.variants(tmp_path)
    assert (
        broken(released["variants"], now, lambda old, new: [f"lost {each}" for each in {*old} - {*new}]) == []
    )


def test_the_moe_keeps_the_name_of_its_default_options(released):
    """The quick twin of the test above, for the constant that has gained fields."""
    plain = Variant(Activation(ACTIVATIONS["silu"], True, None, None), False, True)
    exact, rounded = (
        variant_key({"variant": Constant(each)}, None) for each in (plain, plain._replace(precision="int8"))
    )
    assert released["variants"]["moe"][0].endswith(f" {exact}") and rounded != exact


def test_linear_keeps_its_documented_kernel_symbols(released, tmp_path):
    terrazzo("compile", "linear", "--target", "gfx942", "--brief", "-o", tmp_path / "linear.co")
    symbols = {each.name for each in read_code_object(tmp_path / "linear.co").kernels}
    # The number of tile sizes is no promise.
    promised = [
        each for each in released["kernel symbols"]["linear"] if each[-1] == "0" or each[-1].isalpha()
    ]
    assert promised and set(promised) <= symbols


def original(x, w, bias=None, *, eps=1e-6): ...


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda x, w, bias=None, out=None, *, fast=False, eps=1e-6: ..., None),
        (lambda x, w=None, bias=None, eps=1e-6, **more: ..., None),
        (lambda w, x, bias=None, *, eps=1e-6: ..., "no longer takes x as argument 0"),
        (lambda x, weight, bias=None, *, eps=1e-6: ..., "no longer takes the keyword w"),
        (lambda x, /, w, bias=None, *, eps=1e-6: ..., "no longer takes the keyword x"),
        (lambda x, w, *, bias=None, eps=1e-6: ..., "no longer takes bias as argument 2"),
        (lambda x, w, bias, *, eps=1e-6: ..., "changed the default of bias from None to none"),
        (lambda x, w, bias=None, *, eps=1e-5: ..., "changed the default of eps from 1e-06 to 1e-05"),
        (lambda x, w, bias=None, *, out, eps=1e-6: ..., "now requires out"),
        (7, "is no longer a function"),
    ],
)
def test_the_guard_tells_an_extension_from_a_break(changed, reason):
    assert next(surface.breaks(surface.describe(original), surface.describe(changed)), None) == reason


def test_a_plain_import_is_light_and_still_reaches_the_submodules():
    script = """if True:
        import sys, terrazzo as tz
        assert not {"llvmlite", "ml_dtypes", "terrazzo.ops", "terrazzo.runtime"} & set(sys.modules)
        tz.runtime.specialization.Request, tz.runtime.tuning.Tuning, tz.runtime.devices.HostDevice
        tz.verify.amd.emulator.errors.EmulationError, tz.verify.simulator.Site, tz.layout.errors.LayoutError
        assert not hasattr(tz, "absent") and not hasattr(tz.runtime, "absent")
    """
    subprocess.run([sys.executable, "-c", script], check=True)
