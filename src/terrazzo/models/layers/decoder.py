"""The pre-norm decoder that most architectures are. They differ in their attention and their MLPs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from terrazzo.formats.dtypes import float32
from terrazzo.models.batch import Batch, Need
from terrazzo.models.config import Config
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.model import Model
from terrazzo.models.weights import Tensor, Weights
from terrazzo.ops.rowwise.pointwise import multiply_add
from terrazzo.ops.rowwise.tokens import gather_scale

FeedForward: TypeAlias = Callable[[Tensor], Tensor]


class Mixer(Protocol):
    """The block of a layer in which tokens meet: attention, or a recurrence."""

    @property
    def needs(self) -> Sequence[Need]: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class Layer(NamedTuple):
    """`x += after_mixer(mixer(mixer_norm(x)))`, and then the same for the feed-forward block."""

    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward
    after_mixer: FeedForward | None = None
    after_feed_forward: FeedForward | None = None


class Decoder(Model):
    """An embedding, a stack of `Layer`s on one residual stream, a norm and the LM head."""

    norm_type = RMSNorm
    embedding_gain = branch_gain = logits_gain = 1.0
    logits_softcap: float | None = None

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        body, shape = weights / "model", (self.vocab_size, config.size("hidden_size"))
        self.embedding = body.embedding("embed_tokens", *shape)
        layers = range(config.size("num_hidden_layers"))
        self.layers = [self.layer(config, body / "layers" / index, index) for index in layers]
        self.final_norm = self.norm(config, body / "norm")
        tied_to = self.embedding if config.flag("tie_word_embeddings") else None
        self.head = weights.lm_head("lm_head", *shape, tied_to=tied_to)
        self.layer_needs = [each.mixer.needs for each in self.layers]

    @abstractmethod
    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        """Build the attention of layer `index`, from that layer's weights."""

    @abstractmethod
    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        """Build the MLP or the experts of layer `index`, from that layer's weights."""

    def norm(self, config: Config, weights: Weights) -> RMSNorm:
        return self.norm_type(weights, config.size("hidden_size"), config.number("rms_norm_eps"))

    def layer(self, config: Config, weights: Weights, index: int) -> Layer:
        return Layer(
            self.norm(config, weights / "input_layernorm"),
            self.mixer(config, weights, index),
            self.norm(config, weights / "post_attention_layernorm"),
            self.feed_forward(config, weights, index),
        )

    def __call__(self, batch: Batch) -> Tensor:
        residual = self.embedding(batch.tokens)
        if self.embedding_gain != 1:
            residual = multiply_add(residual, self.embedding_gain)
        x = self.layers[0].mixer_norm(residual)
        next_norms = [*(each.mixer_norm for each in self.layers[1:]), self.final_norm]
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            x = layer.mixer(x, batch)
            if layer is self.layers[-1] and batch.outputs.shape != batch.tokens.shape:
                x, residual = (gather_scale(each, batch.outputs) for each in (x, residual))
            x = layer.after_mixer(x) if layer.after_mixer else x
            x, residual = layer.feed_forward_norm.after_adding(x, residual, self.branch_gain)
            x = layer.feed_forward(x)
            x = layer.after_feed_forward(x) if layer.after_feed_forward else x
            x, residual = next_norm.after_adding(x, residual, self.branch_gain)
        logits = self.head(x, float32)
        if self.logits_gain != 1 or self.logits_softcap:
            logits = multiply_add(logits, self.logits_gain, softcap=self.logits_softcap)
        return logits
