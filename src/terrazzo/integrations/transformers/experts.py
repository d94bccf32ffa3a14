"""Terrazzo's experts behind transformers' calling convention, and Llama 4's MoE block adapted to it."""

from typing import Any, Literal

import torch
from torch import nn
from transformers.activations import ACT2FN

from terrazzo.host.operands import wants_gradient
from terrazzo.integrations.torch import modules
from terrazzo.integrations.torch.parts import member
from terrazzo.integrations.transformers.stock import activation_name, modeling, same_code
from terrazzo.ops import linear

# The slope of `tz.ops.moe`'s "swiglu".
_SWIGLU_ALPHA = 1.702
# transformers' name for each of our parameters, and ours for each of theirs.
_NAMES = {"w1": "gate_up_proj", "w2": "down_proj", "bias1": "gate_up_proj_bias", "bias2": "down_proj_bias"}
_UNGATED_NAMES = _NAMES | {"w1": "up_proj", "bias1": "up_proj_bias"}
EXPERT_PARTS = {theirs: ours for names in (_NAMES, _UNGATED_NAMES) for ours, theirs in names.items()}


def _options(original: Any) -> dict[str, Any]:
    """Translate transformers' experts module, by its flags and its gate, into options of `tz.ops.moe`."""
    name, gate = type(original).__name__, getattr(type(original), "_apply_gate", None)
    if is_llama4_experts(original):
        return {"activation": _activation(original), "weigh_first": True}
    if gate is None or getattr(original, "has_post_expert_norm", True):
        raise ValueError(f"{name} is not a plain layer of experts")
    if not original.has_gate or same_code(gate, modeling("mixtral").MixtralExperts._apply_gate):
        return {"activation": _activation(original)}
    if same_code(gate, modeling("deepseek_v4").DeepseekV4Experts._apply_gate):
        return {"activation": _activation(original), "limit": float(original.limit)}
    has_slope = getattr(original, "alpha", None) == _SWIGLU_ALPHA
    if has_slope and same_code(gate, modeling("gpt_oss").GptOssExperts._apply_gate):
        return {"activation": "swiglu", "limit": float(original.limit)}
    raise ValueError(f"{name} has a gate of its own")


def can_be_listed(module: nn.Module) -> bool:
    """Whether a gate, an up and a down Linear layer for each expert stack into the module's weights."""
    flags = (getattr(module, name, None) for name in ("has_gate", "is_concatenated", "is_transposed"))
    return is_llama4_experts(module) or tuple(flags) == (True, True, False)


def _activation(original: Any) -> str:
    if activation := activation_name(original.act_fn):
        return activation
    name, activation = type(original).__name__, type(original.act_fn).__name__
    raise ValueError(f"{name} has the activation {activation}, not SiLU, GELU or squared ReLU")


def _renamed(key: str, prefix: str, names: dict[str, str]) -> str:
    """Rename the parameter in a state-dict key, keeping any suffix such as `_scale_inv`."""
    # The longest, since one name can begin another.
    old = max((name for name in names if key.startswith(prefix + name)), key=len, default=None)
    return key if old is None else prefix + names[old] + key.removeprefix(prefix + old)


def _project(x: torch.Tensor, stack: Any, biases: Any, expert: int) -> torch.Tensor:
    result: torch.Tensor = linear(x, member(stack, expert), None if biases is None else biases[expert])
    return result


class Experts(modules.Experts):
    """Replaces transformers' experts module `original`, with its state dict's names but not its weights."""

    def __init__(
        self,
        original: nn.Module,
        w1: Any,
        w2: Any,
        *,
        bias1: Any = None,
        bias2: Any = None,
        precision: Literal["exact", "int8"] = "exact",
    ) -> None:
        super().__init__(w1, w2, bias1, bias2, precision=precision, **_options(original))

    # transformers looks these up by name when it saves Qwen3-VL.
    gate_up_proj = property(lambda self: self.w1)
    down_proj = property(lambda self: self.w2)

    @property
    def _names(self) -> dict[str, str]:
        return _UNGATED_NAMES if self.w1.shape[1] == self.w2.shape[2] else _NAMES

    @staticmethod
    def obstacle(original: nn.Module) -> str | None:
        """Return why this class cannot replace `original`, or None if it can."""
        try:
            _options(original)
        except ValueError as error:
            return str(error)
        return None

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        operands = hidden_states, top_k_weights, self.w1, self.w2, self.bias1, self.bias2
        if wants_gradient(*operands):
            return self._one_by_one(hidden_states, top_k_index, top_k_weights)
        return super().forward(hidden_states, top_k_weights, top_k_index)

    def _one_by_one(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Run the experts in a loop of `tz.ops.linear`, which unlike `tz.ops.moe` has a gradient."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(ids[ids >= 0].tolist())):
            tokens, slots = torch.where(ids == expert)
            gains = weights[tokens, slots, None]
            before, after = (gains, 1) if self.options["weigh_first"] else (1, gains)
            hidden = self._activate(_project(x[tokens] * before, self.w1, self.bias1, expert))
            results = _project(hidden, self.w2, self.bias2, expert) * after
            total.index_add_(0, tokens, results.float())
        return total.to(x.dtype)

    def _activate(self, projected: torch.Tensor) -> torch.Tensor:
        gate, *ups = torch.split(projected, self.w2.shape[2], -1)
        if (limit := self.options["limit"]) is not None:
            gate, ups = gate.clamp(max=limit), [up.clamp(-limit, limit) for up in ups]
        if (name := self.options["activation"]) == "swiglu":
            return gate * torch.sigmoid(_SWIGLU_ALPHA * gate) * (ups[0] + 1)
        activated: torch.Tensor = ACT2FN["gelu_pytorch_tanh" if name == "gelu_tanh" else name](gate)
        return activated * ups[0] if ups else activated

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        ours: dict[str, Any] = {}
        super()._save_to_state_dict(ours, prefix, keep_vars)
        destination.update({_renamed(key, prefix, self._names): value for key, value in ours.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, strict, missing, *others = rest
        absent: list[str] = []
        ours = {_renamed(key, prefix, EXPERT_PARTS): value for key, value in state_dict.items()}
        super()._load_from_state_dict(ours, prefix, metadata, strict, absent, *others)
        missing.extend(_renamed(key, prefix, self._names) for key in absent)


class Llama4Moe(nn.Module):
    """Replaces `Llama4TextMoe`, which runs every expert on every token, and runs only the router's top k."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.experts = original.experts
        self.router = original.router
        self.shared_expert = original.shared_expert

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.router.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts" and same_code(
        type(module).forward, modeling("llama4").Llama4TextExperts.forward
    )
