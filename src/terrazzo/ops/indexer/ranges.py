"""The keys that each row sees."""

from typing import Any, NamedTuple

import terrazzo as tz


class Ranges(NamedTuple):
    """Row m sees `starts[m] <= key < ends[m]`. Either tensor may be None."""

    starts: Any
    ends: Any

    @tz.function
    def of(self, row: Any, keys: Any) -> Any:
        """Cut to the keys that exist."""
        return [
            default if bounds is None else tz.clamp(bounds.unchecked()[row].to(tz.int64), 0, keys)
            for bounds, default in ((self.starts, 0), (self.ends, keys))
        ]
