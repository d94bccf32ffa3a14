"""A bundle of Terrazzo's own operators, from Python and from C."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from bundle_support import edit, run_without_terrazzo, terrazzo
from tiers import slow

import terrazzo as tz
from terrazzo.bundle.builder.targets import HOST_PLATFORM
from terrazzo.targets.llvm import codegen

RECIPE = '[ops.linear]\nx = "f32"\n[ops.rms_norm]\nx = "f32"'
EXAMPLE = Path(__file__).parents[2] / "examples/13_bundle.c"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "build.toml").write_text(RECIPE)
    terrazzo("build", folder, "-o", folder / "bundle")
    return folder / "bundle"


def test_it_loads_without_terrazzo_and_has_the_jits_programs(bundle):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 35, 300), torch.randn(150, 300).to(torch.float8_e4m3fn)
    scale = 2.0 ** torch.arange(-3.0, 3.0).reshape(2, 3)
    before = codegen.compilations
    y = tz.ops.linear(x, tz.QuantizedTensor(weight, scale, "fp8-block128"))
    assert codegen.compilations - before <= 2 or "TERRAZZO_CPU" in os.environ  # the pool and the built-in
    exact = weight.double() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:150, :300]
    torch.testing.assert_close(y.double(), x.double() @ exact.T, atol=1e-3, rtol=1e-5)
    torch.save((x, weight, scale, y), bundle.parent / "call.pt")
    run_without_terrazzo(
        """
        x, weight, scale, y = torch.load(folder.parent / "call.pt")
        ops = kernels.get_local_kernel(folder)
        for threads in (1, 3):
            ops.set_num_threads(threads)
            assert ops.get_num_threads() == threads and torch.equal(ops.linear(x, weight, scale), y)
        for sign in (1, -1):  # the second call differs only in its addresses
            spread = (sign * x).repeat_interleave(2, -1)[..., ::2]
            assert torch.equal(ops.linear(spread, weight, scale), sign * y)

        with raises(ValueError, match="x has 200 columns; it should have 300"):
            ops.linear(x[..., :200], weight, scale)
        with raises(ValueError, match="scale"):
            ops.linear(x, weight, scale[:1])
        with raises(TypeError, match="weight_scale is a list; it should be a PyTorch tensor"):
            ops.linear(x, weight, [1.0])
        with raises(ValueError, match="not built for these arguments: they have x=float16"):
            ops.linear(x.half(), weight, scale)
        with raises(ValueError, match="requires a gradient"):
            ops.linear(x.clone().requires_grad_(), weight, scale)

        @kernels.use_kernel_forward_from_hub("FP8Linear")
        class Linear(torch.nn.Module):
            def forward(self, input):
                raise NotImplementedError

        layer = Linear()
        layer.weight, layer.weight_scale_inv = map(torch.nn.Parameter, (weight, scale))
        layer.bias = None
        source = kernels.LocalLayerRepository(folder, layer_name="FP8Linear")
        with kernels.use_kernel_mapping({"FP8Linear": {"cpu": source}}):
            kernels.kernelize(layer, mode=kernels.Mode.INFERENCE, device="cpu")
        assert torch.equal(layer(x), y)
        with torch.no_grad():
            layer.weight_scale_inv *= 2
        assert torch.equal(layer(x), 2 * y)

        expected = torch.nn.functional.rms_norm(x, (300,), x[0, 0], 1e-6)
        torch.testing.assert_close(ops.rms_norm(x, x[0, 0], eps=1e-6), expected)
        """,
        bundle,
    )
    terrazzo("verify", bundle)


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_the_c_program(compiler, bundle, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    package = shutil.copytree(bundle / "build/torch-universal", tmp_path / "package")
    library, program = package / "lib" / HOST_PLATFORM, tmp_path / "program"
    flags = ["-Wall", "-Werror", f"-I{package}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    language = ["-x", "c++"] if compiler == "c++" else ["-std=c99"]
    subprocess.run([compiler, *language, EXAMPLE, *flags, "-lterrazzo_ops", "-o", program], check=True)

    def run(**settings):
        result = subprocess.run(program, env=settings, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    assert run()[0] == 0, run()
    status, message = run(TERRAZZO_CPU="generic")
    assert status == 1 and "the bundle has no code for this CPU; TERRAZZO_CPU=generic rules out" in message
    edit(package / "index.tsv", f"\t{HOST_PLATFORM}\t", f"\t{HOST_PLATFORM}\tavx1024 ")
    status, message = run()
    assert status == 1 and "needs avx1024" in message


@slow
def test_every_operator_builds_and_passes_its_case(tmp_path):
    shown = terrazzo("build", "--ops", "all", "--targets", "host,gfx950", "-o", tmp_path).stdout
    variants = shown.partition("Note:")[0]  # the note is of GPU kernels for larger sizes
    assert "run natively" in variants and "emulated" in variants and "only compiled" not in variants


@slow
def test_int8_variants_build_and_pass_their_cases(tmp_path):
    options = 'weight = "int4-group32"\npacked = true\nprecision = "int8"\n'
    (tmp_path / "build.toml").write_text(f"[ops.linear]\n{options}[ops.moe]\n{options}")
    terrazzo("build", tmp_path, "-o", tmp_path / "bundle")
    index = (tmp_path / "bundle/build/torch-universal/index.tsv").read_text()
    variants = [line for line in index.splitlines() if "\tlinear\t" in line or "\tmoe\t" in line]
    assert len(variants) >= 2 and all("'int8'" in line for line in variants)
