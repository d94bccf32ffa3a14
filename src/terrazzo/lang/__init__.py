"""What a kernel author writes. The public names are exported by `terrazzo` itself."""

# Value and the modules behind its operators need each other; the cycle resolves from this end.
import terrazzo.lang.core.values  # noqa: F401

__all__: list[str] = []
