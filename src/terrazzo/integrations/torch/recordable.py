"""A promise that a module makes to whatever records it."""

from torch import nn


class Recordable(nn.Module):
    """Its `forward` makes only calls that a `tz.Graph` can record, so a model's one graph may include it."""
