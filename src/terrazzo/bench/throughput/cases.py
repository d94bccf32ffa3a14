"""The cases, which every contender runs with the same token counts."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    """`sequences` prompts of `prompt` random tokens, and then `steps` decode steps.

    Only the steps are timed or, if there are none, the prompt.

    Attributes:
        is_uniform: Whether all sequences have the same tokens, and so choose the same experts.
    """

    name: str
    prompt: int
    steps: int
    sequences: int = 1
    is_uniform: bool = False

    @property
    def timed_tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)

    @property
    def is_at_depth(self) -> bool:
        """Whether one sequence decodes after a prompt, which costs far more than the steps that are timed."""
        return self.sequences == 1 and self.prompt > 0 and self.steps > 0

    def uniform(self) -> "Case":
        return replace(self, name=f"uniform-{self.name}", is_uniform=True)

    def __str__(self) -> str:
        if self.sequences > 1:
            return f"Decode of {self.sequences} {'equal ' if self.is_uniform else ''}sequences"
        if not self.steps:
            return f"Prefill of {self.prompt:,}"
        return f"Decode at {self.prompt:,}" if self.prompt else "Decode"


PREFILL, DECODE = Case("prefill", 512, 0), Case("decode", 0, 64)
CASES = {each.name: each for each in (PREFILL, DECODE, Case("context", 2048, 64), Case("batch", 8, 32, 8))}
