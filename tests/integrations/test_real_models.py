"""Real models, whose activations have outliers. SmolLM2's sizes of 576 and 192 make partial blocks."""

import gc
import math
import subprocess
import sys

import pytest
import torch
from accelerate import init_empty_weights
from integrations import tiny_models as tiny
from models.stepping import logits_in_steps
from tiers import slow
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from terrazzo.checkpoints.reader import Checkpoint, locate
from terrazzo.formats import SCHEMES
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.models import loading
from terrazzo.ops import QuantizedTensor

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEAR_TIE = 1e-4
TEXT = """\
The ferry leaves the harbour at seven in the morning, when the water is still flat and grey. Most of the \
passengers work on the mainland, and they sit in the same seats every day. In winter the crossing is often \
cancelled, and the island's only shop runs out of bread by the afternoon.

A computer stores a number as a fixed count of bits. With fewer bits the number takes less memory and can be \
read more quickly, but it must be rounded to the nearest value that the format can hold. Whether the error \
matters depends on what is done with the number afterwards.

To make a simple soup, chop two onions and cook them slowly in butter until they are soft. Add the potatoes, \
cover them with water, and let the pot simmer for twenty minutes. Season it with salt and pepper, and serve \
it hot.

Plants use the energy of sunlight to turn water and carbon dioxide into sugar, and they release oxygen as \
they do so. Nearly every animal on Earth depends on this process, either because it eats plants or because \
it eats other animals that do.
"""


def download(name):
    try:
        return locate(name)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")


def perplexity(model, tokens: torch.Tensor) -> float:
    return math.exp(model(tokens, labels=tokens).loss)


def test_quantise_load_and_run(tmp_path):
    download(NAME)
    report = quantize_checkpoint(NAME, tmp_path, "fp8-block128")
    assert len(report.errors) == 30 * 7
    assert report.error < 0.03

    tokens = AutoTokenizer.from_pretrained(tmp_path)(TEXT, return_tensors="pt").input_ids
    model, reference = load_model(tmp_path), tiny.reference_model(tmp_path)
    assert tiny.logit_error(model, reference, tokens) < 1e-3
    assert tiny.logit_error(model, reference, tokens[:, :1]) < 1e-3

    exact = perplexity(model, tokens)
    assert exact < 30
    assert perplexity(load_model(tmp_path, precision="fast"), tokens) == pytest.approx(exact, rel=0.005)


def stock_twin(ours, folder):
    """Stock transformers on the same weights. Each is in f32 only while its module runs, to save memory."""
    with init_empty_weights():
        stock = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=torch.float32, experts_implementation="eager"
        )
    twins = {module: ours.get_submodule(path) for path, module in stock.named_modules() if module._parameters}

    def fill(module, inputs):
        for name in module._parameters:
            weight = getattr(twins[module], {"gate_up_proj": "w1", "down_proj": "w2"}.get(name, name))
            if weight is not None:
                values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight.float()
                module._parameters[name] = values

    for module in twins:
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(
            lambda each, *_: each._parameters.update(dict.fromkeys(each._parameters))
        )
    return stock.eval()


@slow
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("name", [NAME, GRANITE])
def test_logits_and_perplexity(name, scheme, monkeypatch):
    gc.collect()  # The last case's models hold cycles.
    folder = download(name)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model, options = load_model(folder, scheme), {"output_router_logits": True} if name == GRANITE else {}
    actual, expected = model(tokens, labels=tokens), stock_twin(model, folder)(tokens, **options)
    errors = ((actual.logits - expected.logits).norm(dim=-1) / expected.logits.norm(dim=-1))[0]
    # The engine's model too, with two shorter copies of the text in its batch, one of which only decodes.
    monkeypatch.setenv("TERRAZZO_WEIGHT_CACHE_GIB", "0")
    ours, ids = loading.load_model(Checkpoint(folder), scheme=scheme), tokens[0].tolist()
    for logits in logits_in_steps(ours, [ids, ids[:12], ids[:40]], [37, 1, 7]):
        wanted = expected.logits[0, : len(logits)]
        own = (torch.from_numpy(logits) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        errors[: len(own)] = errors[: len(own)].maximum(own)

    is_tied = torch.zeros(len(errors), dtype=torch.bool)
    for logits in expected.router_logits if options else ():
        last, following = logits.topk(model.config.num_experts_per_tok + 1).values[:, -2:].T
        is_tied |= last - following < NEAR_TIE
    # Where a near-tie falls the other way, attention carries the difference to every later token.
    is_after_flip = (is_tied & (errors > 1e-4)).cumsum(0) > 0
    clear, apart = (errors.where(each, 0).max() for each in (~is_after_flip, is_after_flip))
    print(
        f"\n{name} {scheme}: perplexity {math.exp(actual.loss):.2f} on {len(errors)} tokens, "
        f"{is_tied.sum()} near-ties, logits within {clear:.1e}; "
        f"{apart:.1e} on the {is_after_flip.sum()} tokens from a flipped near-tie on"
    )
    assert clear < 1e-3


PEAK = """
import re, sys
from pathlib import Path
from terrazzo import load_model

def kibibytes(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = kibibytes("VmRSS")
load_model(*sys.argv[1:])
print(1024 * (kibibytes("VmHWM") - before))
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "scheme"), [(NAME, "fp8-block128"), (GRANITE, "fp8-block128")])
def test_peak_memory(tmp_path, name, scheme):
    folder = download(name)
    size = quantize_checkpoint(folder, tmp_path, scheme).output_bytes
    for arguments in ([tmp_path], [folder, scheme]):
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *arguments]))
        print(f"\n{name} {arguments[1:]}: {peak / size:.2f} times {size} bytes of {scheme}")
        assert peak < 1.2 * size
