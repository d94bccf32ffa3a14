"""Has transformers read a checkpoint's configs and tokenizer.

Its `Auto` classes take only a folder, and read that as plain UTF-8. Checkpoints may have byte-order marks or
UTF-16, so transformers is given a temporary folder with the checked files, and with nothing else to follow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig

from terrazzo.checkpoints import files
from terrazzo.checkpoints.reader import Checkpoint


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Re-raise any error as a ValueError about `subject`: for a bad value, transformers raises all types."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{subject}: {type(error).__name__}: {error}") from error


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"{checkpoint.config_file}: transformers does not know model_type {model_type!r}, "
            "and a checkpoint's own code is never run"
        )
    with TemporaryDirectory() as folder, error_context(f"{checkpoint.config_file} is not a valid config"):
        files.write_json(Path(folder, files.CONFIG), checkpoint.config)
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = str(checkpoint.folder)
    return config


def settings_file(folder: Path) -> Path:
    """Return the file with the generation settings, which in older checkpoints is the model's config."""
    file = folder / files.GENERATION_CONFIG
    return file if file.is_file() else folder / files.CONFIG


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    file = settings_file(checkpoint.folder)
    settings = files.read_json(file)
    parse: Any = GenerationConfig.from_dict
    if file.name == files.CONFIG:
        # The config's class drops generation settings, but has defaults for the special tokens.
        parse, settings = GenerationConfig.from_model_config, settings | read_config(checkpoint).to_dict()
    try:
        config: GenerationConfig = parse(dict(settings))
        return config
    except Exception as error:  # of any type, and it may not name the key
        given: dict[str, Any] = {}
        for key, value in settings.items():
            given[key] = value
            with error_context(f"{file}: {key} is {value!r:.80}"):
                parse(dict(given))
        raise ValueError(f"{file} is not a valid config: {error}") from error


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary, transformers would make an empty tokenizer and say nothing.
    if not any(any(checkpoint.folder.glob(pattern)) for pattern in files.VOCABULARIES):
        raise FileNotFoundError(f"{checkpoint.folder} has no tokenizer files, such as tokenizer.json")
    config = read_config(checkpoint)
    with TemporaryDirectory() as folder:
        files.copy_companions(checkpoint.folder, Path(folder))
        files.write_json(Path(folder, files.CONFIG), checkpoint.config)
        with error_context(f"the tokenizer in {checkpoint.folder} cannot be loaded"):
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
