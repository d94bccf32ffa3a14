"""Who uses each page of a pool, and the tree of token prefixes by which unused pages are found again."""

from __future__ import annotations

from collections import OrderedDict
from heapq import heappop, heappush

from terrazzo.engine.cache_layout import Group


class Prefix:
    """A node of the prefix tree: its parent's tokens, and then those whose bytes are `key`.

    Children are looked up by the tokens themselves, so no collision of hashes can confuse two prompts.

    Attributes:
        pages: For some pools, a page that is right up to this prefix's last token, or its recurrent state.
        users: The sequences whose paths end here.
    """

    __slots__ = ("children", "key", "length", "pages", "parent", "users")

    def __init__(self, parent: Prefix | None = None, key: bytes = b"", length: int = 0) -> None:
        self.parent, self.key, self.length, self.users = parent, key, length, 0
        self.children: dict[bytes, Prefix] = {}
        self.pages: dict[PagePool, int] = {}

    def child(self, key: bytes, length: int) -> Prefix:
        if key not in self.children:
            self.children[key] = Prefix(self, key, length)
        return self.children[key]

    def prune(self) -> None:
        """Take this node out of the tree if nothing needs it, and then its ancestors."""
        node = self
        while node.parent is not None and not (node.pages or node.children or node.users):
            parent, node.parent = node.parent, None
            del parent.children[node.key]
            node = parent


class PagePool:
    """Reference counts for the pages of a group. An unused page stays cached while a `Prefix` names it.

    Eviction is a segmented LRU: pages that merely slid out of a window go before those that a later prompt
    is likely to want.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.spare = group, group.spare
        self.users: dict[int, int] = {}
        # Pages from here on have never been written, so they take no memory.
        self.touched = 0
        self._free: list[int] = []
        self._prefixes: dict[int, list[Prefix]] = {}
        self._valued: set[int] = set()
        self._cold: OrderedDict[int, None] = OrderedDict()
        self._warm: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.group.pages - len(self.users)

    def allocate(self) -> int:
        """Return a page, of which one has to be `available`. It keeps whatever it held."""
        cached = len(self._cold) + len(self._warm)
        if not self._free and (self.touched == self.group.pages or cached > self.spare):
            for prefix in list(self._prefixes[next(iter(self._cold or self._warm))]):
                self.detach(prefix)
        if self._free:
            page = heappop(self._free)
        else:
            page, self.touched = self.touched, self.touched + 1
        self.users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._leave_lru(page)
        self.users[page] = self.users.get(page, 0) + 1

    def release(self, page: int, *, is_valued: bool = True) -> None:
        if is_valued:
            self._valued.add(page)
        self.users[page] -= 1
        if self.users[page]:
            return
        del self.users[page]
        if page in self._prefixes:
            (self._warm if page in self._valued else self._cold)[page] = None
        else:
            self._recycle(page)

    def attach(self, prefix: Prefix, page: int) -> None:
        """Make a page that is in use the one that a prefix names."""
        if (earlier := prefix.pages.get(self)) != page:
            prefix.pages[self] = page
            self._prefixes.setdefault(page, []).append(prefix)
            if earlier is not None:
                self._unname(earlier, prefix)

    def detach(self, prefix: Prefix) -> None:
        self._unname(prefix.pages.pop(self), prefix)
        prefix.prune()

    def _unname(self, page: int, prefix: Prefix) -> None:
        self._prefixes[page].remove(prefix)
        if not self._prefixes[page]:
            del self._prefixes[page]
            if page not in self.users:
                self._leave_lru(page)
                self._recycle(page)

    def _leave_lru(self, page: int) -> None:
        self._cold.pop(page, None)
        self._warm.pop(page, None)

    def _recycle(self, page: int) -> None:
        self._valued.discard(page)
        heappush(self._free, page)  # Lowest first, which keeps a sequence's pages in order.
