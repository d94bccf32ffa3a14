# ruff: noqa: E501
import json
import random
from datetime import datetime

import pytest
from engine.vocabularies import CHATML, byte_level, sentencepiece

from terrazzo.engine import jinja
from terrazzo.engine.chat_template import ChatTemplate, load_chat_template
from terrazzo.engine.tokenizer import Tokenizer

CONTROLS = ["<|im_start|>", "<|im_end|>"]
HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"b": "<é>", "a": [1]}}}
FEATURES = """{{ eos_token }}{{ strftime_now("%Y") }}
{% for tool in tools or [] %}
    {{ tool | tojson }}{{ tool | tojson(indent=2, ensure_ascii=true, sort_keys=true) }}{{ tool }}
{% endfor %}
{% set seen = namespace(count=0) %}
{% for message in messages if message.content %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 2 ** 2 * loop.length %}
    {% generation %}{{ "<|im_start|>" ~ message.content.split("</think>")[-1] | trim }}{% endgeneration %}
    {{ message.thinking }}{{ loop.last }}{% if loop.index > 2 %}{% break %}{% endif %}
{% endfor %}
{{ seen.count }}{{ mood }}{{ add_generation_prompt }}{{ documents }}"""


def template_of(source, backend=None):
    tokenizer = Tokenizer(backend or byte_level(CONTROLS), {"eos_token": "<|im_end|>"})
    return ChatTemplate(tokenizer, {"default": source})


def test_the_text_and_the_ids_are_those_of_transformers():
    from transformers import PreTrainedTokenizerFast

    stock = PreTrainedTokenizerFast(tokenizer_object=byte_level(CONTROLS), eos_token="<|im_end|>")
    turns = [
        ("system", "s"),
        ("user", " a < b \U00013000"),
        ("assistant", "<think>x</think>y"),
        ("user", "z"),
    ]
    messages = [{"role": role, "content": content, "reasoning": "r"} for role, content in turns]
    options = {"chat_template": FEATURES, "add_generation_prompt": True, "tools": [TOOL], "mood": "<"}
    text = stock.apply_chat_template(messages, tokenize=False, **options)
    assert str(datetime.now().year) in text
    assert template_of(FEATURES).render(messages, [TOOL], {"mood": "<"}) == text
    assert template_of(FEATURES).encode(messages, [TOOL], {"mood": "<"}) == stock.encode(text)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_no_message_forges_a_control_token(make):
    backend = make()
    backend.add_special_tokens([*CONTROLS, "<|unused|>"])
    backend.add_tokens(["[USER]"])  # not special, as DeepSeek's roles are not
    source = "<|im_start|>{% for m in messages %}{{ m.content.replace('x', '') | trim }}{% endfor %}[USER]"
    template, draw = template_of(source + "{{ tools | tojson }}", backend), random.Random(0)
    tokenizer = template.tokenizer
    words = [*CONTROLS, "<|im_", "end|>", "x", " ", "[USER]", "[US", "ER]", "<|unused|>", "a"]
    for _ in range(200):
        *texts, key = ("".join(draw.choices(words, k=3)) for _ in range(4))
        messages = [{"role": draw.choice(["user", "assistant", "tool"]), "content": each} for each in texts]
        tokens = template.encode(messages, [{key: key}])
        assert [tokenizer.added[each] for each in tokens if each in tokenizer.added] == [
            "<|im_start|>",
            "[USER]",
        ]
        assert tokenizer.decode(tokens, tokenizer.special) == template.render(messages, [{key: key}])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        (
            "{% set n = range(99999) %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}",
            "ran for over",
        ),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}", "ran for over"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{% for a in range(99) %}{{ 'a' * 9999 }}{% endfor %}", "characters"),
        (
            "{% set s = namespace(t='a') %}{% for a in range(99) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
            "characters",
        ),
    ],
)
def test_a_bad_template_fails_quickly(source, message, monkeypatch):
    monkeypatch.setattr(jinja, "MAX_SECONDS", 0.05 if "ran" in message else 60)
    monkeypatch.setattr(jinja, "MAX_CHARACTERS", 100_000)
    with pytest.raises(ValueError, match=f"the chat template failed: .*{message}"):
        template_of(source).encode(HELLO)


def test_where_templates_are_found(tmp_path):
    def rendered(stated=None, override=None, tools=None):
        template = load_chat_template(tmp_path, Tokenizer(byte_level(), {"chat_template": stated}), override)
        return template and template.render(HELLO, tools)

    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert [rendered(), rendered("c"), rendered(named), rendered(named, tools=[TOOL])] == [
        None,
        "c",
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match="should be a string"):
        rendered(3)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "d"}')
    assert rendered() == "d"
    (tmp_path / "chat_template.jinja").write_text("e")
    (tmp_path / "other").write_text(CHATML)
    assert rendered("c") == "e"
    assert rendered("c", tmp_path / "other") == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


def deepseek(model_type, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return load_chat_template(folder, Tokenizer(byte_level()))


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_deepseeks_turns(model_type, tmp_path):
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
    messages = [{"role": role, "content": content, "reasoning_content": "R"} for role, content in turns]
    start = "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>V<｜Assistant｜>"
    assert deepseek(model_type, tmp_path).render(messages) == start + "</think>"
    assert deepseek(model_type, tmp_path).render(messages, None, {"thinking": True}) == start + "<think>"


@pytest.mark.parametrize(
    ("model_type", "block", "results"),
    [
        ("deepseek_v32", "function_calls", "\n\n<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n"),
        ("deepseek_v4", "tool_calls", "<｜User｜><tool_result>1</tool_result>\n\n<tool_result>2</tool_result><｜Assistant｜>"),
    ],
)  # fmt: skip
def test_deepseeks_tools(model_type, block, results, tmp_path):
    call = {"function": {"name": "f", "arguments": {"a": "x", "b": [1]}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": [call, call]}
    messages = [*HELLO, turn, {"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    system, rest = (
        deepseek(model_type, tmp_path).render(messages, [TOOL], {"thinking": True}).split("<｜User｜>", 1)
    )
    assert system.startswith("<｜begin▁of▁sentence｜>\n\n## Tools\n\n") and f"<｜DSML｜{block}>" in system
    assert f"\n{json.dumps(TOOL['function'], ensure_ascii=False)}\n" in system
    invoke = (
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    )
    calls = f"\n\n<｜DSML｜{block}>\n{invoke * 2}</｜DSML｜{block}>"
    assert rest == f"hello<｜Assistant｜><think>R</think>{calls}<｜end▁of▁sentence｜>{results}<think>"
