import base64
import json
import random

import pytest
import tiers
from engine.vocabularies import byte_level, sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import processors

from terrazzo.engine.request import Request
from terrazzo.engine.sampler import Sample
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.tokenizer import TextTooLong, Tokenizer, load_tokenizer
from terrazzo.models.config import Unsupported

WORDS = [" a", "b", "  ", " ", "\n", " .", "é", "中", "🙂", "<s>"]
KINDS = [sentencepiece, byte_level]


@pytest.mark.parametrize("make", KINDS)
def test_the_pieces_are_the_text_that_was_encoded(make):
    tokenizer, draw = Tokenizer(make(), {"bos_token": "<s>"}), random.Random(0)
    for _ in range(200):
        prompt, answer = ("".join(draw.choices(WORDS, k=count)) for count in (2, 8))
        detokenizer, tokens = tokenizer.detokenizer(tokenizer.encode("b" + prompt)), tokenizer.encode(answer)
        step = draw.choice([1, 1, 3])
        pieces = [detokenizer.add(tokens[start : start + step]) for start in range(0, len(tokens), step)]
        assert "".join(pieces) == answer.replace("<s>", "")
        assert b"".join(map(tokenizer.token_bytes, tokens)) == answer.encode()


def test_an_incomplete_character_ends_the_text_as_a_replacement():
    tokenizer = Tokenizer(byte_level())
    detokenizer = tokenizer.detokenizer()
    assert detokenizer.add(tokenizer.encode("a中")[:-1]) == "a"
    assert detokenizer.add([], is_last=True) == "\ufffd"


@pytest.mark.parametrize("make", KINDS)
def test_a_request_keeps_its_first_space_after_any_prompt(make):
    tokenizer = Tokenizer(make())
    for prompt in ("a", "中中", "🙂中", "é" * 9, "a "):
        limits = {"max_context": 99, "eos_token_ids": (), "tokenizer": tokenizer, "matcher": None}
        request = Request(tokenizer.encode(prompt), SamplingParams(), print, **limits)
        assert "".join(request.add_token(Sample(each)).text for each in tokenizer.encode(" a")) == " a"


@pytest.mark.parametrize("make", KINDS)
def test_the_ids_are_those_of_transformers(make, tmp_path):
    from transformers import AutoTokenizer

    inner = make()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    inner.enable_truncation(4)
    inner.enable_padding(length=64, pad_token="<s>")
    inner.save(str(tmp_path / "tokenizer.json"))
    declared = {str(inner.get_vocab_size()): {"content": "<think>", "special": False}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": declared}
    settings |= {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    settings |= {"additional_special_tokens": ["<x>"], "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, stock, draw = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), random.Random(0)
    assert ours.eos_token_id == stock.eos_token_id and ours.size == len(stock)
    for _ in range(100):
        text = "".join(draw.choices([*WORDS, "</s>", "<think>", "<x>"], k=8))
        assert (tokens := ours.encode(text)) == stock.encode(text)
        assert ours.decode(tokens) == stock.decode(tokens, skip_special_tokens=True)


@tiers.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_published_tokenizers_and_templates(name):
    from pathlib import Path

    from transformers import AutoTokenizer

    from terrazzo.engine.chat_template import load_chat_template

    folder = Path(snapshot_download(name, allow_patterns=["*token*.json", "config.json"]))
    ours, stock = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    text = "It's 12,345.6 <b>°C</b>!\n\n\tdef f(x):  return [x]  # 中文 🙂"
    assert ours.encode(text) == stock.encode(text)
    messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    expected = stock.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert load_chat_template(folder, ours).encode(messages) == expected


def test_kimis_ranks_merge_as_in_tiktoken(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"\xe4\xb8", b"12", b"34", b"aB"]
    lines = (f"{base64.b64encode(each).decode()} {rank}\n" for rank, each in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    declared = {"264": {"content": "[EOS]", "special": True}, "266": {"content": "<think>", "special": False}}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "eos_token": "[EOS]",
        "added_tokens_decoder": declared,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    tokens = tokenizer.encode("abcab中1234 aB<think>[EOS]")
    # Digits go in threes, and a capital begins a word.
    assert tokens == [258, 257, 259, 0xAD, 260, *b"34 aB", 266, 264]
    assert tokenizer.decode(tokens) == "abcab中1234 aB<think>" and tokenizer.eos_token_id == 264


def test_missing_and_broken_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no tokenizer files"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(Unsupported, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(ValueError, match="cannot be loaded"):
        load_tokenizer(tmp_path)


def test_bad_text_is_refused():
    tokenizer = Tokenizer(byte_level())
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenizer.encode("a\ud800")
    tokenizer.refuse_far_past("é" * 35_000, 70_000)
    with pytest.raises(TextTooLong, match="over 8,176 tokens"):
        tokenizer.refuse_far_past("a" * 10**7, 1000)
