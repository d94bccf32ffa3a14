"""Each dialect's parser and grammar, on turns as the publishers' templates write them."""

# ruff: noqa: E501
import random
from itertools import groupby

import numpy as np
import pytest
import tiers
from engine.vocabularies import byte_level

from terrazzo.engine.grammar import Grammars
from terrazzo.engine.server.dialects import DIALECTS, Call, find_dialect
from terrazzo.engine.server.parser import make_parser
from terrazzo.engine.server.turn_grammar import TurnGrammar
from terrazzo.engine.tokenizer import Tokenizer

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
WEATHER |= {"$defs": {"unit": {"enum": ["c", "f"]}}}
TOOLS = {"weather": WEATHER, "we": {"type": "object", "properties": {}}}
CALLS = [Call("weather", {"city": "12", "days": 3}), Call("we", {})]

ARGUMENTS = '{"city": "12", "days": 3}'
OBJECTS = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "we", "arguments": {}}'
DSML = (
    '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="we">\n</｜DSML｜invoke>\n'
)
TURNS = {
    "deepseek-v4": f"<｜DSML｜tool_calls>\n{DSML}</｜DSML｜tool_calls>",
    "deepseek-v3.2": f"<｜DSML｜function_calls>\n{DSML}</｜DSML｜function_calls>",
    "deepseek-v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}"
    "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>we\n```json\n{}\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>we<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.we:1<|tool_call_argument_begin|>{{}}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    "minimax": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="we">\n</invoke>\n</minimax:tool_call>',
    "glm-4.5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>we\n</tool_call>",
    "glm": "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call><tool_call>we</tool_call>",
    "qwen-xml": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=we>\n</function>\n</tool_call>",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]we[ARGS]{{}}",
    "mistral-v3": f"[TOOL_CALLS][{', '.join(OBJECTS)}]",
    "granite": f"<|tool_call|>[{', '.join(OBJECTS)}]",
    "llama": f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "hermes": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in OBJECTS),
}
TOKENS = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "</arg_value>",
        "<arg_value>",
        "｜DSML｜",
        "[ARGS]",
    ),
    *("[TOOL_CALLS]", "<|tool_call|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    *("<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>", "<|tool_call_end|>"),
]
each_dialect = pytest.mark.parametrize("name", DIALECTS)


def dialect_of(name):
    return find_dialect("<think>", name)


def calls_of(name):
    return CALLS[:1] if DIALECTS[name].separator is None else CALLS


def parse(name, text, is_thinking=False):
    """The reasoning, the content and the calls, which have to be the same wherever the stream is cut."""
    results, draw = [], random.Random(0)
    for most in (len(text) + 1, 1, 4, 11):
        parser, events, rest = make_parser(dialect_of(name), TOOLS, is_thinking), [], text
        while rest:
            size = most if most > len(text) else draw.randint(1, most)
            events, rest = events + parser.add(rest[:size]), rest[size:]
        events += parser.add("", is_last=True)
        texts = ("".join(v for k, v in events if k == field) for field in ("reasoning_content", "content"))
        results.append((*texts, [value for field, value in events if field == "tool_calls"]))
    assert len(list(groupby(results))) == 1, (text, results)
    return results[0]


@each_dialect
def test_a_turn_is_split(name):
    dialect, turn = dialect_of(name), TURNS[name]
    opener, closer = dialect.think
    gap = "" if dialect.answer else "\n\n"
    assert "".join(text for text, _ in dialect.write(calls_of(name))) == turn
    assert find_dialect(turn + "ipython" * (name == "llama")).call == dialect.call
    assert parse(name, turn) == ("", "", calls_of(name))
    assert parse(name, f"{opener}a <b{closer}{gap}{turn}") == ("a <b", "", calls_of(name))
    assert parse(name, f"{opener}a{closer}{gap}{dialect.answer}b <c {{ \n") == ("a", "b <c { \n", [])
    if dialect.trigger:
        assert parse(name, f"\na\n{closer}\n\nSo.\n{turn}\n", is_thinking=True) == ("a", "So.", CALLS)


@each_dialect
def test_what_is_no_call_stays_in_the_content(name):
    turn = TURNS[name]
    for text in (turn.replace("weather", "other"), turn[: turn.index("days")]):
        assert parse(name, text) == ("", text.rpartition("<|message|>")[2], [])


@each_dialect
def test_damaged_turns_never_raise_nor_depend_on_the_cuts(name):
    draw, dialect = random.Random(1), dialect_of(name)
    whole = f" {dialect.think[0]} a {dialect.think[1]} b {TURNS[name]} c {TURNS[name]}"
    for _ in range(40):
        start = draw.randrange(len(whole))
        text = (
            whole[:start] + draw.choice(["", " ", "{", "}", '"']) + whole[start + draw.choice([0, 1, 30]) :]
        )
        assert all(call.name in TOOLS for call in parse(name, text)[2])


@pytest.mark.parametrize("name", [name for name, each in DIALECTS.items() if each.separator is not None])
def test_values_keep_their_type_and_their_white_space(name):
    for city in ("\n  a <b>\n\n", '"quoted"', "null", "", "}</tool_call>"):
        calls = [
            Call("weather", {"city": city, "days": 1, "unit": unit, "zip": "12"}) for unit in ("c", None)
        ]
        assert parse(name, "".join(text for text, _ in DIALECTS[name].write(calls)))[2] == calls


def test_other_spellings():
    swapped = f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>'
    assert parse("hermes", swapped)[2] == parse("granite", f"<|tool_call|> [ {OBJECTS[0]} ]")[2] == CALLS[:1]
    assert parse("granite", f"So.<tool_call>[{OBJECTS[0]}]") == ("", "So.", CALLS[:1])
    preamble = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
    header = " to=functions.weather<|channel|>commentary json<|message|>"
    assert parse("harmony", preamble + header + ARGUMENTS) == ("", "So.", CALLS[:1])
    assert parse("glm", TURNS["glm-4.5"])[2] == CALLS


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def vocabulary(request):
    tokens = {} if request.param == "spelled" else {request.param: TOKENS}
    tokenizer = Tokenizer(byte_level(**tokens), {"eos_token": "<s>"})
    return tokenizer, Grammars(tokenizer, tokenizer.size, [0])


def matcher_for(name, vocabulary, allows_text=False):
    tokenizer, grammars = vocabulary
    special = {text: token for token, text in tokenizer.added.items() if grammars.is_special(token)}
    grammar = TurnGrammar(dialect_of(name), special)
    options = [grammar.calls(TOOLS, is_parallel=True, allows_text=allows_text)]
    return grammars.matcher(grammar=grammar.finish(options, is_thinking=False, may_think=True))


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little"))


@each_dialect
def test_the_grammar_allows_the_models_own_turns(name, vocabulary):
    def accepts(text, allows_text):
        matcher = matcher_for(name, vocabulary, allows_text)
        for token in [*vocabulary[0].encode(text), 0]:
            if token not in allowed(matcher):
                return False
            matcher.advance(token)
        return True

    dialect, turn = dialect_of(name), TURNS[name]
    thought = "a < b".join(dialect.think)
    for allows_text in (False, True):
        assert accepts(turn, allows_text) and accepts(thought + turn, allows_text)
        assert not accepts(turn.replace("3", "30"), allows_text)
        assert not accepts(turn.replace("weather", "other"), allows_text)
        assert accepts(f"{thought}{dialect.answer}No.", allows_text) == allows_text
    if dialect.other_trigger:
        other = turn.replace(dialect.trigger, dialect.other_trigger)
        assert accepts(other, True) and not accepts(other.replace("3", "30"), True)


@tiers.slow
@each_dialect
def test_every_walk_through_the_grammar_is_a_valid_call(name, vocabulary):
    tokenizer, draw = vocabulary[0], np.random.default_rng(0)
    # Free text ends only if the walk spells its closing tag, so it is steered to.
    tail = dialect_of(name).parameter.partition("$value")[2].rstrip()
    for _ in range(4):
        matcher, tokens = matcher_for(name, vocabulary), []
        while 0 not in (choices := allowed(matcher)):
            step = [int(draw.choice(choices))]
            if len(choices) > 100 and draw.random() < 0.3:
                text, (opener, closer) = tokenizer.decode(tokens, tokenizer.special), dialect_of(name).think
                ending = closer if text.startswith(opener) and closer not in text else tail or '"'
                step = tokenizer.encode(ending) if tokenizer.encode(ending)[0] in choices else step
            for token in step:
                matcher.advance(token)
            tokens += step
        _, content, calls = parse(name, tokenizer.decode(tokens, tokenizer.special))
        assert calls and not content
        for call in calls:
            given = {"unit": None, "zip": "00"} | call.arguments
            assert call == CALLS[1] or (isinstance(given["city"], str) and given["days"] in range(1, 10))
            assert given["unit"] in ("c", "f", None) and given["zip"].isdigit()
