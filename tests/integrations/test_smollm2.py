"""A real model, whose sizes of 576 and 192 make partial blocks and whose activations have outliers."""

import math

import pytest
import torch
from integrations import tiny_models as tiny
from transformers import AutoTokenizer

from terrazzo.checkpoints.hub import locate
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def perplexity(model, tokens: torch.Tensor) -> float:
    return math.exp(model(tokens, labels=tokens).loss)


def test_quantise_load_and_run(tmp_path):
    try:
        locate(NAME)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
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
