import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from terrazzo.integrations.transformers.generate import Detokenizer

WORDS = [" a", "b", "  ", " ", "\n", " .", "é", "中", "🙂", "<s>"]


def sentencepiece():
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁▁"]
    vocabulary = {name: index for index, name in enumerate(names)}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "▁")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence(list(steps))
    return inner


def byte_level():
    names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return inner


@pytest.mark.parametrize("make", [sentencepiece, byte_level])
def test_the_pieces_are_the_text_that_was_encoded(make):
    tokenizer, draw = PreTrainedTokenizerFast(tokenizer_object=make(), bos_token="<s>"), random.Random(0)
    for _ in range(200):
        prompt, answer = ("".join(draw.choices(WORDS, k=count)) for count in (2, 8))
        detokenizer, tokens = Detokenizer(tokenizer, tokenizer.encode("b" + prompt)), tokenizer.encode(answer)
        step = draw.choice([1, 1, 3])
        pieces = [detokenizer.add(tokens[start : start + step]) for start in range(0, len(tokens), step)]
        assert "".join(pieces) == answer.replace("<s>", "")


def test_an_incomplete_character_ends_the_text_as_a_replacement():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level())
    detokenizer = Detokenizer(tokenizer, [])
    assert detokenizer.add(tokenizer.encode("a中")[:-1]) == ""
    assert detokenizer.add([], is_last=True) == "a\ufffd"
