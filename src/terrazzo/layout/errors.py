"""The error that layouts raise."""


class LayoutError(ValueError):
    """A layout is malformed, or an operation has no result that is known to be right."""
