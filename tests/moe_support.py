"""What the tests of the mixture of experts share."""

from pathlib import Path

import pytest

VECTORS = Path(__file__).parents[2] / "shared/vectors/operators"


def outside_vector(name):
    """Its PyTorch tensors, and its metadata."""
    pytest.importorskip("torch")
    if not VECTORS.exists():
        pytest.skip("needs ../shared/vectors")
    from safetensors import safe_open

    with safe_open(VECTORS / f"{name}.safetensors", "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()
