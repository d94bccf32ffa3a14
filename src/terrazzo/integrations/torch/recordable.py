"""The marker of modules that are safe to capture in a `tz.Graph`."""

from torch import nn


class Recordable(nn.Module):
    """A module whose `forward` makes only calls that a `tz.Graph` can record, as a model's graph does."""
