import json

import pytest
from engine.server.served import SteeredEngine, serving
from engine.vocabularies import CHATML, byte_level


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny Llama whose tokens are bytes, as a folder and as stock transformers."""
    from models.random_models import publish, random_model

    folder = tmp_path_factory.mktemp("served")
    tokenizer = byte_level(["<|im_start|>", "<|im_end|>", "<|tool_call|>"], ["<think>", "</think>"])
    stock = publish(random_model("llama", vocab_size=tokenizer.get_vocab_size() + 5), folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder, stock


@pytest.fixture
def engine(published):
    """For a test that starts its own server, or that wants the engine alone."""
    return SteeredEngine(published[0], max_sequences=4, kv_cache_bytes=8 << 20)


@pytest.fixture(scope="module")
def client(published):
    with serving(SteeredEngine(published[0], max_sequences=4, kv_cache_bytes=8 << 20)) as client:
        yield client
