import json

import numpy as np
import pytest
from engine.vocabularies import byte_level, sentencepiece

from terrazzo.engine.grammar import Grammars
from terrazzo.engine.tokenizer import Tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": -3, "maximum": 40}, "b": {"enum": ["é", " x"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little"))


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_every_walk_satisfies_the_schema(make):
    tokenizer, draw, values = Tokenizer(make(), {"eos_token": "</s>"}), np.random.default_rng(0), []
    grammars = Grammars(tokenizer, tokenizer.size + 50, [tokenizer.eos_token_id])
    for _ in range(30):
        matcher, tokens = grammars.matcher(SCHEMA), []
        while not matcher.is_finished:
            tokens.append(int(draw.choice(allowed(matcher))))
            matcher.advance(tokens[-1])
        assert list(allowed(matcher)) == [tokenizer.eos_token_id]
        values.append(json.loads(tokenizer.decode(tokens)))
    assert all(list(each) == ["a", "b"] and -3 <= each["a"] <= 40 for each in values)
    assert {each["b"] for each in values} == {"é", " x"}


@pytest.mark.parametrize(
    "given",
    [
        {"json_schema": {"type": "colour"}},
        {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json_schema": {"$ref": "#/$defs/missing"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"type": "string", "pattern": "("}},
        {"json_schema": {"const": float("nan")}},
        {"json_schema": {"const": "a" * 10**6}},
        {"json_schema": {"properties": {str(each): {} for each in range(5001)}}},
        {"json_schema": {"items": {"patternProperties": {f"^{each}$": {} for each in range(33)}}}},
        {"json_schema": {"pattern": "a?" * 5000}},
        {"json_schema": {str(each): {"$ref": f"#/{each + 1}"} for each in range(9000)} | {"$ref": "#/0"}},
        {"grammar": "start: missing"},
    ],
)
def test_what_cannot_be_enforced_is_refused(given):
    with pytest.raises(ValueError, match=r"schema or grammar|JSON") as caught:
        Grammars(Tokenizer(byte_level()), 257, [0]).matcher(**given)
    assert "x-guidance" not in str(caught.value)


def test_json_may_be_indented_but_not_padded():
    tokenizer = Tokenizer(byte_level())
    grammars, value = Grammars(tokenizer, 257, [0]), {"a": [1, {"b": None}]}
    for options in ({}, {"separators": ",:"}, {"indent": 4}, {"indent": "\t"}):
        matcher = grammars.matcher({"type": "object"})
        for token in tokenizer.encode(json.dumps(value, **options)):
            matcher.advance(token)
        assert matcher.is_finished
    matcher = grammars.matcher({"type": "object"})
    for token in tokenizer.encode("{\n "):
        matcher.advance(token)
    assert not set(tokenizer.encode("\n\t")) & set(allowed(matcher))
