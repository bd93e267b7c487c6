"""The prefixes that the cache knows, as a tree with a page's tokens on each edge."""

from dataclasses import dataclass
from typing import Any, TypeAlias

# A prefix is named by the one before it and its own tokens. Keys compare in full, so a hash collision is harmless, and
# the one before compares by identity, so a key cannot come to mean other tokens.
Parent: TypeAlias = "Prefix | str | None"  # before a first page, the salt stands in for a prefix
PrefixKey = tuple[Parent, tuple[int, ...]]


@dataclass(eq=False, repr=False, slots=True)
class Prefix:
    """The tokens up to the end of a page. It outlasts its own pages, since a window needs only the later ones."""

    key: PrefixKey
    pages: dict[Any, Any]  # the cached page that ends it, for each group that has one
    uses: int = 0  # by those pages, by longer prefixes, and by sequences
    snapshot: Any = None  # the cached slot that has the state after it, which is a use too


class PrefixTree:
    """Knows each prefix for as long as it has a use."""

    def __init__(self) -> None:
        self.known: dict[PrefixKey, Prefix] = {}

    def hold(self, key: PrefixKey) -> Prefix:
        """Returns the prefix of a key, which may be new, with one more use."""
        prefix = self.known.setdefault(key, Prefix(key, {}))
        if not prefix.uses and isinstance(key[0], Prefix):
            key[0].uses += 1
        prefix.uses += 1
        return prefix

    def drop(self, prefix: Parent) -> None:
        """Ends one use of a prefix."""
        while isinstance(prefix, Prefix):
            prefix.uses -= 1
            if prefix.uses:
                return
            del self.known[prefix.key]
            prefix = prefix.key[0]
