"""A bundle runs on a copy of the host, so it binds arguments as the JIT does."""

import re
from pathlib import Path

import pytest
from bundle_support import run_without_terrazzo, terrazzo

from terrazzo import host

KERNELS = """\
from dataclasses import dataclass
from typing import NamedTuple
import torch
import terrazzo as tz

__all__ = ["affine", "negated", "gated"]

@dataclass
class Bias:
    values: tz.Tensor
    factor: float

class Plus(NamedTuple):
    weight: tz.Tensor
    bias: Bias

    @tz.function
    def apply(self, x, at):
        return x * self.weight[at] + self.bias.values[at] * self.bias.factor

class Minus(NamedTuple):
    weight: tz.Tensor
    bias: Bias

    @tz.function
    def apply(self, x, at):
        return -Plus(*self).apply(x, at)

@tz.kernel
def apply_layer(layer, x: tz.Tensor):
    x[tz.program_id(0)] = layer.apply(x[tz.program_id(0)], tz.program_id(0))

def affine(x, weight, bias, factor, kind=Plus):
    apply_layer[len(x)](kind(weight, Bias(bias, factor)), x := x.clone())
    return x

def negated(*arguments):
    assert not isinstance(arguments[0], tz.Tensor)
    return affine(*arguments, Minus)

def gated(x):
    return tz.ops.silu_mul(x[:, :8], x[:, 8:])
"""
CASES = """\
import torch

def test_both(bundle):
    x, weight, bias = torch.randn(3, 5)
    torch.testing.assert_close(bundle.affine(x, weight, bias, 2.0), x * weight + 2 * bias)
    torch.testing.assert_close(bundle.negated(x, weight, bias, 3.0), -x * weight - 3 * bias)

def test_a_library_operator(bundle):
    x = torch.randn(2, 16)
    torch.testing.assert_close(bundle.gated(x), torch.nn.functional.silu(x[:, :8]) * x[:, 8:])
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("structures")
    recipe = '[bundle]\nname = "structures"\nsource = "layered.py"\ntests = "layered_cases.py"'
    for name, text in {"layered.py": KERNELS, "layered_cases.py": CASES, "build.toml": recipe}.items():
        (folder / name).write_text(text)
    terrazzo("build", folder, "-o", folder / "bundle")
    return folder / "bundle"


def test_structures_that_differ_only_in_type_have_their_own_variants(bundle):
    assert "type(layer)=Minus layer.weight=float32[:] type(layer.bias)=Bias" in (
        (bundle / "build/torch-universal/index.tsv").read_text()
    )
    run_without_terrazzo(
        """
        ops, (x, weight, bias) = kernels.get_local_kernel(folder), torch.randn(3, 7)
        sys.modules["numpy"] = None
        torch.testing.assert_close(ops.affine(x, weight, bias, 0.5), x * weight + bias / 2)
        torch.testing.assert_close(ops.negated(x, weight, bias, 0.5), -x * weight - bias / 2)
        with raises(ValueError, match="they have layer.weight=float64"):
            ops.affine(x, weight.double(), bias, 0.5)
        """,
        bundle,
    )


def test_the_copy_differs_only_in_its_imports(bundle):
    copies = list((bundle / "build/torch-universal/_python/host").glob("*.py"))
    assert {"binder.py", "programs.py", "tensors.py", "threads.py"} <= {each.name for each in copies}
    for copy in copies:
        original = Path(host.__file__).with_name(copy.name).read_text()
        assert re.sub(r"from \.\.", "from terrazzo.", copy.read_text()) == original
