"""The frequencies of rotary position embeddings, and the ways in which configs stretch them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from terrazzo.models.config import Config

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]

_MAX_LENGTH = 2**24  # float32 holds no later position


@dataclass(frozen=True)
class Rope:
    """RoPE's angles as a function of position. Layers whose `Rope`s are equal share them in a `Batch`.

    Attributes:
        frequencies: Radians a position for each pair of features, as the bytes of float32.
        gain: YaRN's factor on the cosines and sines.
        shift: What is added to each token's position.
        temperature: Llama 4's `beta` and a length. The gain grows with the log of the lengths passed.
    """

    frequencies: bytes = field(repr=False)
    gain: float = 1.0
    shift: int = 0
    temperature: tuple[float, int] | None = None

    @property
    def pairs(self) -> int:
        return len(self.frequencies) // 4

    def fill(self, positions: Any, cos: Floats, sin: Floats) -> None:
        """Write the cosines and sines, [T, pairs]. Angles round to float32, as they did in training."""
        at = (positions + self.shift).astype(np.float32)
        angles = at[:, None] * np.frombuffer(self.frequencies, np.float32)
        np.cos(angles, out=cos)
        np.sin(angles, out=sin)
        if self.gain != 1 or self.temperature:
            beta, length = self.temperature or (0, 1)
            gain = self.gain * (1 + beta * np.log1p(at[:, None] // length)) if beta else self.gain
            cos *= gain
            sin *= gain


def rope_settings(
    config: Config, layer_type: str | None = None, *, unset: Mapping[str, Any] | None = None
) -> Config:
    """Gather `rope_parameters`, or those of one type of layer, from the keys that any era of config has.

    `unset` stands in for them in a config that has none.
    """
    key = "rope_scaling" if config.settings.get("rope_scaling") else "rope_parameters"
    section = config.section(key) if key in config else Config(unset or {}, config.source)
    if layer_type is not None and layer_type in section:
        section = section.section(layer_type)
    outer = {key: config.settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    length = config.size("max_position_embeddings")
    defaults = {"rope_type": section.settings.get("type"), "original_max_position_embeddings": length}
    settings = {**defaults, **outer, **section.settings, "max_position_embeddings": length}
    if "original_max_position_embeddings" in config:
        settings["original_max_position_embeddings"] = config.size("original_max_position_embeddings")
    return Config(settings, section.source)


def context_length(config: Config) -> int:
    """Return the most tokens of a sequence. Configs often add a scaling, and leave their length as it was."""
    rope, stated = rope_settings(config), config.size("max_position_embeddings")
    if rope.settings["rope_type"] not in ("linear", "yarn"):
        return stated
    stretched = rope.size("original_max_position_embeddings") * rope.number("factor", 1)
    return max(stated, int(min(stretched, _MAX_LENGTH)))


def read_rope(settings: Config, width: int) -> Rope:
    """Return the RoPE of `rope_settings` for the first `width` features of a head."""
    settings.check(
        width >= 2 and width % 2 == 0, "partial_rotary_factor", f"leave an even width, not {width}"
    )
    theta = settings.number("rope_theta", 10_000)
    settings.check(theta > 1, "rope_theta", "be above 1")
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    powers = (np.float64(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    scaling = _SCALINGS[settings.choice("rope_type", _SCALINGS, "default")]
    frequencies, gain = scaling(settings, powers)
    return Rope(frequencies.astype(np.float32).tobytes(), gain)


def head_rope(settings: Config, width: int, *, is_partial: bool = False) -> Rope:
    """Return the RoPE of heads `width` wide. Only if `is_partial` may it leave a part of them unrotated."""
    share = settings.number("partial_rotary_factor", 1)
    settings.check(share <= 1, "partial_rotary_factor", "be at most 1")
    if share != 1 and not is_partial:
        settings.refuse("partial_rotary_factor")
    return read_rope(settings, int(width * share))


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    """YaRN's `mscale`: how much q and k grow when the context is stretched by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _unscaled(settings: Config, powers: Floats) -> tuple[Floats, float]:
    return np.float32(1) / powers, 1.0


def _linear(settings: Config, powers: Floats) -> tuple[Floats, float]:
    return np.float32(1) / powers / np.float32(settings.number("factor")), 1.0


def _blend(powers: Floats, factor: float, kept: Any) -> Any:
    """Slow each frequency by `factor`, except for the share `kept` of it."""
    return 1 / (factor * powers) * (1 - kept) + 1 / powers * kept


def _llama3(settings: Config, powers: Floats) -> tuple[Floats, float]:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    settings.check(high > low, "high_freq_factor", "be above low_freq_factor")
    turns = settings.size("original_max_position_embeddings") / (math.tau * powers)
    return _blend(powers, settings.number("factor"), np.clip((turns - low) / (high - low), 0, 1)), 1.0


def _yarn(settings: Config, powers: Floats) -> tuple[Floats, float]:
    trained, pairs = settings.size("original_max_position_embeddings"), len(powers)
    factor = settings.number("factor", settings.size("max_position_embeddings") / trained)
    # The pairs that turn `beta` times over the trained context bound the ramp.
    betas = [settings.number(key, 0, is_positive=False) for key in ("beta_fast", "beta_slow")]
    first, last = (
        pairs * math.log(trained / (math.tau * turns), settings.number("rope_theta", 10_000))
        for turns in (betas[0] or 32, betas[1] or 1)
    )
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)

    own, shared = (settings.number(key, 0, is_positive=False) for key in ("mscale", "mscale_all_dim"))
    gain = yarn_magnitude(factor)
    if own and shared:
        gain = yarn_magnitude(factor, own) / yarn_magnitude(factor, shared)
    return _blend(powers, factor, 1 - ramp), settings.number("attention_factor", gain)


# Each maps the powers of theta to frequencies and a gain.
# Dynamic scaling changes nothing up to `max_position_embeddings`, where a model's context ends.
_SCALINGS = {"default": _unscaled, "dynamic": _unscaled, "linear": _linear, "llama3": _llama3, "yarn": _yarn}
