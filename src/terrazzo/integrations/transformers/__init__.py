"""transformers models whose matrices stay in their stored format and run on Terrazzo's operators."""

from importlib.metadata import version
from importlib.util import find_spec

for _package in ("torch", "transformers", "huggingface_hub"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(
            f'models need {_package}: run pip install ".[models]" in the Terrazzo checkout', name=_package
        )

try:
    from terrazzo.integrations.transformers.load import load_model
    from terrazzo.integrations.transformers.pretrained import disable, enable
except ImportError as error:
    if not (error.name or "").startswith("transformers"):
        raise
    raise ImportError(
        f"transformers {version('transformers')} has moved something that Terrazzo uses ({error}); "
        'run pip install ".[models]" in the Terrazzo checkout for a release that fits'
    ) from error

__all__ = ["disable", "enable", "load_model"]
