"""Feed-forward blocks: the gated MLP, and the mixture of experts with its router."""

from dataclasses import dataclass
from typing import Any

from terrazzo.formats.dtypes import float32
from terrazzo.models.config import Config
from terrazzo.models.weights import Experts, Heads, Linear, Tensor, Weights, project
from terrazzo.ops.fused_moe.operator import moe_route
from terrazzo.ops.rowwise.activations import gated_activation, silu_mul
from terrazzo.ops.rowwise.pointwise import multiply_add


class GatedMLP:
    """`down(activation(gate(x)) * up(x))`, from a `hidden` size through an inner `width`."""

    def __init__(
        self,
        weights: Weights,
        hidden: int,
        width: int,
        *,
        bias: bool = False,
        activation: str = "silu",
        limit: float | None = None,
    ) -> None:
        weights = weights.split(Heads(width, {"gate_proj": 1, "up_proj": 1}, {"down_proj": 1}))
        self.gate_and_up = [
            weights.linear(name, width, hidden, bias=bias) for name in ("gate_proj", "up_proj")
        ]
        self.down = weights.linear("down_proj", hidden, width, bias=bias)
        self.activation, self.limit = activation, limit

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = project(self.gate_and_up, x)
        if self.activation == "silu" and self.limit is None:
            return self.down(silu_mul(gate, up))
        return self.down(gated_activation(gate, up, self.activation, self.limit))


class Router:
    """Picks `num_experts_per_tok` experts for each token. `options` are those of `tz.ops.moe_route`."""

    def __init__(self, config: Config, layer: Linear, **options: Any) -> None:
        self.layer, self.k, self.options = layer, config.size("num_experts_per_tok"), options
        experts = layer.out_features
        config.check(
            self.k <= experts, "num_experts_per_tok", f"be from 1 to the number of experts, {experts}"
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and the ids of each token's experts."""
        routing: tuple[Tensor, Tensor] = moe_route(self.layer(x, float32), self.k, **self.options)
        return routing


@dataclass
class MoE:
    """Routed experts, plus any shared expert, whose result the sigmoid of `shared_gate` may weigh."""

    router: Router
    experts: Experts
    shared: GatedMLP | None = None
    shared_gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.router(x))
        if self.shared is None:
            return routed
        gate = None if self.shared_gate is None else self.shared_gate(x)
        return multiply_add(self.shared(x), gate=gate, addend=routed)


def dense_mlp(config: Config, weights: Weights, *, bias: bool = False) -> GatedMLP:
    """Llama's block."""
    check_silu(config)
    return GatedMLP(weights, config.size("hidden_size"), config.size("intermediate_size"), bias=bias)


def expert_count(config: Config) -> int:
    """Publishers and versions of transformers differ on the key. The router's shape confirms the choice."""
    keys = "num_experts", "num_local_experts", "n_routed_experts"
    return config.size(next((each for each in keys if each in config), keys[0]))


def plain_moe(config: Config, weights: Weights, router: str, width: int, **routing: Any) -> MoE:
    """Experts of an inner `width`, behind the layer `router`. `routing` is for `tz.ops.moe_route`."""
    check_silu(config)
    E, hidden = expert_count(config), config.size("hidden_size")
    return MoE(
        Router(config, weights.linear(router, E, hidden), **routing),
        weights.experts("experts", E, hidden, width),
    )


def qwen_feed_forward(config: Config, weights: Weights, index: int, *, shared: bool) -> GatedMLP | MoE:
    """The block of layer `index` in Qwen's MoE models: a dense MLP, or experts and perhaps a shared one."""
    if index in config.integers("mlp_only_layers") or (index + 1) % config.size("decoder_sparse_step", 1):
        return dense_mlp(config, weights)
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    block = plain_moe(config, weights, "gate", width, renormalize=config.flag("norm_topk_prob"))
    if shared:
        block.shared = GatedMLP(
            weights / "shared_expert", hidden, config.size("shared_expert_intermediate_size")
        )
        block.shared_gate = weights.linear("shared_expert_gate", 1, hidden)
    return block


def check_silu(config: Config) -> None:
    config.choice("hidden_act", ["silu", "swish"], "silu")


def grouped_moe(config: Config, weights: Weights) -> MoE:
    """DeepSeek-V3's block: sigmoid scores, a bias that only steers, groups of experts, and shared ones."""
    check_silu(config)
    # Only the publishers' own code reads these three.
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    config.limit("moe_layer_freq", 1)
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    E, groups, top_groups = expert_count(config), config.size("n_group"), config.size("topk_group")
    config.check(E % groups == 0, "n_group", f"divide the {E} experts")
    config.check(top_groups <= groups, "topk_group", f"be from 1 to n_group, {groups}")
    eligible = E // groups * top_groups
    is_enough = config.size("num_experts_per_tok") <= eligible
    config.check(is_enough, "num_experts_per_tok", f"be at most the {eligible} experts of topk_group groups")
    router = Router(
        config,
        weights.linear("gate", E, hidden),
        score="sigmoid",
        bias=weights.tensor("gate.e_score_correction_bias", E),
        groups=groups,
        top_groups=top_groups,
        renormalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
    )
    shared_width = width * config.size("n_shared_experts", 0, least=0)
    shared = GatedMLP(weights / "shared_experts", hidden, shared_width) if shared_width else None
    return MoE(router, weights.experts("experts", E, hidden, width), shared)
