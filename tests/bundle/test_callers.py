"""A bundle serves autograd's strided gradients, and C callers of kernels with awkward names."""

import shutil
import subprocess

import kernels
import pytest
import torch
from bundle_support import run_without_terrazzo, terrazzo

from terrazzo.bundle.builder.targets import HOST_PLATFORM

ALPHA, BETA = "\N{GREEK SMALL LETTER ALPHA}", "\N{GREEK SMALL LETTER BETA}"
NAMES = f"{ALPHA} {BETA} {ALPHA}1 u03b1 grid0 double new device arguments __LINE_".split()
TEXT = "*/ /* grid[1]=int ??/ \\"
FILES = {
    "build.toml": '[bundle]\nname = "odd"\nsource = "odd_kernels.py"\ntests = "odd_cases.py"',
    "odd_kernels.py": f"""
import torch
import terrazzo as tz

__all__ = ["digits", "idle", "product", "product_rows"]

@tz.kernel
def digits({", ".join(f"{name}: int" for name in NAMES)}, out: tz.Tensor, note: tz.Const[str]):
    out[0] = {" + ".join(f"{10**place} * {name}" for place, name in enumerate(NAMES))}

@tz.program
def idle():
    pass

@tz.kernel
def product_rows(factor: float, x: tz.Tensor, block: tz.Const[int], y: tz.Tensor, out: tz.Tensor):
    row, columns = tz.program_id(0), tz.span(0, block)
    out[row, columns] = factor * x[row, columns] * y[row, columns]

@torch.library.custom_op("odd::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    product_rows[len(x)](2.0, x, 8, y, out)
    return out

@product.register_fake
def _(x, y):
    return x.new_empty(x.shape)

def keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs)

def backward(ctx, gradient):
    return tuple(product(gradient, each) for each in reversed(ctx.saved_tensors))

product.register_autograd(backward, setup_context=keep)
""",
    "odd_cases.py": f"""
import torch

def test_all(bundle):
    bundle.idle()
    bundle.digits[1](*range(10), out := torch.zeros(1, dtype=torch.int64), {TEXT!r})
    assert out._version == 1
    assert out == 9876543210 and bundle.product(torch.ones(2, 3), torch.ones(2, 3)).eq(2).all()
""",
}
CALLER = r"""
#include "odd.h"

int main(void) {
  int64_t result = 0;
  terrazzo_tensor out = {&result, "int64", 1, {1}, {1}};
  const char *note = "'*/ /* grid[1]=int ?\?/ \\\\'";
  return odd_run_idle(0) || odd_run_digits(0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, &out, note)
      || result != 9876543210;
}
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")
    terrazzo("build", folder, "-o", folder / "bundle")
    return folder / "bundle"


@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -std=c++11 -x c++"])
def test_any_names_and_constants_make_a_header_that_compiles(bundle, compiler, tmp_path):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    package = bundle / "build/torch-universal"
    assert f"note={TEXT!r}\n" in (package / "include/odd.h").read_text("utf-8")
    library, source, program = package / "lib" / HOST_PLATFORM, tmp_path / "caller.c", tmp_path / "caller"
    source.write_text(CALLER)
    flags = ["-Wall", "-pedantic", "-Werror", f"-I{package}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run([*compiler.split(), source, *flags, "-lodd", "-o", program], check=True)
    assert subprocess.run(program).returncode == 0


def test_a_custom_op_compiles_and_takes_an_expanded_gradient(bundle):
    run_without_terrazzo(
        """
        product = kernels.get_local_kernel(folder).product
        x, y = (torch.arange(-6.0, 6.0).reshape(3, 4).add(n).requires_grad_() for n in (0, 5))
        product(x, y).sum().backward()
        assert torch.equal(x.grad, 2 * y) and torch.equal(y.grad, 2 * x)
        assert product(x.to("meta"), y.to("meta")).shape == (3, 4)
        """,
        bundle,
    )


def test_strided_inputs_are_copied_with_a_warning_and_outputs_are_refused(bundle, caplog):
    launch = kernels.get_local_kernel(bundle).product_rows[3]
    values, out = torch.arange(-30.0, 30.0), torch.zeros(3, 4)
    views = [values[7].expand(3, 4), values[5:17].view(4, 3).T, values.view(3, 20)[:, 1::5]]
    for x, y in zip(views, [*views[1:], values[:12].view(3, 4)], strict=True):
        launch(-0.5, x, 8, y, out)
        assert torch.equal(out, -0.5 * x * y)
    assert out._version == 3
    assert [each.message.partition(" on each")[0] for each in caplog.records] == [
        "product_rows copies x and y",
        "product_rows copies x",
    ]
    with pytest.raises(ValueError, match="pass tensors whose last axis has stride 1"):
        launch(1.0, out, 8, out, torch.zeros(4, 3).T)
