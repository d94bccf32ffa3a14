"""transformers models whose matrices stay in their stored format and run on Terrazzo's operators."""

from importlib.util import find_spec

for _package in ("torch", "transformers", "accelerate", "huggingface_hub"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(
            f'models need {_package}: run pip install ".[models]" in the Terrazzo checkout', name=_package
        )

from terrazzo.integrations.transformers.load import load_model  # noqa: E402

__all__ = ["load_model"]
