"""Record a release: its public surface, and one of each thing that its users store.

Run it once, with the release's own source first on the path. It writes `tests/release/VERSION/`:

    PYTHONPATH=RELEASE/src:tests python -m release.record VERSION
"""

import ast
import json
import os
import pickle
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from bundle_support import terrazzo
from release import artifacts, surface
from terrazzo.verify.amd.code_object import read_code_object
from transformers import AutoConfig, AutoModelForCausalLM

import terrazzo as tz
from terrazzo.integrations.torch import QuantizedLinear

SOURCE = Path(tz.__file__).parent
# The docs name these, though no `__all__` does.
DOCUMENTED = [
    "terrazzo.layout.errors:LayoutError",
    "terrazzo.runtime.devices:HostDevice",
    "terrazzo.runtime.devices:use_device",
]
SCRIPTS = ["terrazzo", "terrazzo.bench.bundles", "terrazzo.bench.emulator"]

# A width of 160 ends in a partial block.
SIZES = {"vocab_size": 16, "hidden_size": 160, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": ({"hidden_size": 256, "intermediate_size": 128}, ["fp8-block128", "int4-group128"]),
    "qwen3_moe": (
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        tz.formats.SCHEMES,
    ),
    "granitemoe": (EXPERTS | {"head_dim": 160}, ["fp8-block128", "int4-group128"]),
    "gpt_oss": (EXPERTS, ["mxfp4"]),
}


def public_paths():
    for file in sorted(SOURCE.rglob("*.py")):
        names = [each.id for each in ast.walk(ast.parse(file.read_text())) if isinstance(each, ast.Name)]
        module = ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
        if "__all__" in names and (public := surface.find(module).__all__):
            yield from (module, *(f"{module}:{name}" for name in sorted(public)))
    yield from DOCUMENTED


def record_surface(scratch):
    terrazzo("compile", "linear", "--target", "gfx942", "-o", scratch / "linear.co")
    terrazzo("build", "--ops", "all", "--targets", "generic", "-o", scratch / "library")
    header = scratch / "library/build/torch-universal/include/terrazzo_ops.h"
    return {
        "python": {path: surface.describe(surface.find(path)) for path in public_paths()},
        "scripts": dict.fromkeys(SCRIPTS),
        "commands": surface.commands(),
        "torch operators": surface.torch_operators(),
        "C functions": artifacts.c_functions(header.read_text()),
        "variants": artifacts.variants(scratch / "library"),
        "kernel symbols": {
            "linear": sorted(each.name for each in read_code_object(scratch / "linear.co").kernels)
        },
    }


def seeded_model(model_type, settings):
    """Its values repeat, so that they compress, with a period and factors that show a misplaced scale."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    random = np.random.default_rng(0)
    for parameter in model.parameters():
        values = np.resize(random.standard_normal(37), parameter.shape)
        if parameter.ndim > 1:
            values *= 2.0 ** -(np.arange(values.shape[-1]) // 32 % 3)
            values *= 2.0 ** -(np.arange(values.shape[-2])[:, None] % 3 + 2)
        parameter.data = torch.tensor(values, dtype=torch.bfloat16)
    return model


def record_checkpoints(folder, scratch):
    for model_type, (settings, schemes) in MODELS.items():
        seeded_model(model_type, settings).save_pretrained(scratch / model_type)
        for scheme in schemes:
            checkpoint = folder / f"{model_type}-{scheme}"
            terrazzo("quantize", scratch / model_type, "--scheme", scheme, "-o", checkpoint)
            model = tz.load_model(checkpoint)
            np.save(f"{checkpoint}.npy", model(artifacts.TOKENS).logits.numpy())
            np.savez(f"{checkpoint}.npz", **artifacts.probed_weights(model))


def record_pickles(folder):
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 160), np.float32) * 4.0 ** (np.arange(160, dtype=np.float32) // 32)
    for scheme in tz.formats.SCHEMES:
        tensors = [tz.quantize(values, scheme), tz.quantize(torch.from_numpy(values), scheme)]
        if scheme == "int4-group128":
            offset = random.standard_normal((3, 2), np.float32)
            tensors = [
                tz.QuantizedTensor(each.data, each.scale, scheme, offset=shift)
                for each, shift in zip(tensors, (offset, torch.from_numpy(offset)), strict=True)
            ]
        forms = dict(zip(("numpy", "torch"), tensors, strict=True))
        forms |= {f"{library} packed": each.packed() for library, each in forms.items()}
        (folder / f"{scheme}.pickle").write_bytes(pickle.dumps(forms))
        torch.save(forms, folder / f"{scheme}.pt")
        np.save(folder / f"{scheme}.npy", tensors[0].dequantize())
    layer = QuantizedLinear(tz.quantize(torch.from_numpy(values), "fp8-block128"), torch.arange(3.0))
    torch.save({"module": layer, "state": layer.state_dict()}, folder / "layer.torch")


def record_bundle(folder, scratch):
    """Versions 1, 2 and 3 are built, and 3 is rolled back."""
    targets = artifacts.BUNDLE_TARGETS.values()
    for version in (1, 2, 3):
        project = artifacts.write_project(scratch / "project", version)
        terrazzo("build", project, "--targets", ",".join(targets), "-o", folder)
    for target in targets:
        terrazzo("rollback", folder, "affine_rows", "--target", target, "--reason", "too slow")


def record_tuning(folder, scratch):
    """The times are the host's, so what the search found is stored beside its record."""
    mark, (tuning,) = artifacts.tune(right=3)
    shutil.copytree(scratch / "cache/tunings", folder / "tunings")
    found = {"mark": mark, "seconds": [each.seconds for each in tuning.outcomes]}
    (folder / "found.json").write_text(json.dumps(found))


def write_surface(sections, path):
    """An entry to a line."""
    texts = []
    for title, entries in sections.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
        texts.append(f" {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(texts) + "\n}\n")


def write_archive(folder, path):
    """With no owners, times or paths of the machine that made it."""
    local = [os.fsencode(each) for each in (folder.parent, SOURCE.parent, Path.cwd(), sys.prefix)]
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            assert not any(each in file.read_bytes() for each in local), f"{file} holds a local path"
            member = tarfile.TarInfo(file.relative_to(folder).as_posix())
            member.size = file.stat().st_size
            with file.open("rb") as contents:
                archive.addfile(member, contents)


def main(version):
    release = Path(__file__).parent / version
    release.mkdir()
    with tempfile.TemporaryDirectory() as name:
        scratch, stored = Path(name), Path(name, "stored")
        os.environ["TERRAZZO_CACHE"] = str(scratch / "cache")
        for part in ("checkpoints", "pickles", "cache"):
            (stored / part).mkdir(parents=True)
        record_tuning(stored / "cache", scratch)
        record_pickles(stored / "pickles")
        record_bundle(stored / "bundle", scratch)
        record_checkpoints(stored / "checkpoints", scratch)
        write_archive(stored, release / "stored.tar.xz")
        write_surface(record_surface(scratch), release / "surface.json")


if __name__ == "__main__":
    main(*sys.argv[1:])
