"""What a config says of each module's layout, in one form for every scheme."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from soar.formats.nibbles import NibbleFormat
from soar.models.quantised.layout import Layout
from soar.runtime.errors import SoarError

Settings = Mapping[str, Any]  # a quantization_config, or a section of one


class Unreadable(Exception):
    """Names a feature of a scheme that SOAR lacks."""


class Rule(NamedTuple):
    pattern: re.Pattern[str]  # matched from the start of a module's path
    layout: Layout | None  # None leaves the module unquantised


@dataclass(frozen=True)
class Scheme:
    """The first rule that matches a module gives its layout. Other linear modules and experts take the default."""

    rules: Sequence[Rule] = ()
    default: Layout | None = None
    default_takes_head: bool = False

    def layouts(self) -> list[Layout]:
        return [each for each in dict.fromkeys([self.default, *(rule.layout for rule in self.rules)]) if each]

    def layout_of(self, paths: Sequence[str], is_head: bool = False) -> Layout | None:
        """Returns the layout of a module, which a config may know by any of several paths."""
        default = self.default if self.default_takes_head or not is_head else None
        return next((rule.layout for rule in self.rules if any(map(rule.pattern.match, paths))), default)


def rules(names: Any, layout: Layout | None, takes_children: bool = True) -> Iterator[Rule]:
    """Yields a rule for each of a config's names, globs and `re:` patterns. A name may be the end of a path."""
    if not isinstance(names, list | None) or not all(isinstance(name, str) for name in names or ()):
        raise SoarError(f"The config has a bad list of modules to quantise or leave out ({names}). Mend it.")
    for name in names or ():
        glob = ".*".join(map(re.escape, name.strip(".").split("*")))
        end = r"(\.|$)" if takes_children else "$"
        try:
            yield Rule(re.compile(name[3:] if name.startswith("re:") else rf"(.*\.)?{glob}{end}"), layout)
        except re.error as error:
            raise SoarError(
                f"The config has a bad list of modules to quantise or leave out ({name}: {error}). Mend it."
            ) from None


def int4_group(bits: Any, size: Any) -> int | None:
    """Returns the columns that share a scale, or None for a whole row, if SOAR has such integers."""
    if bits != 4:
        raise Unreadable("no number of bits" if bits is None else f"{bits}-bit integers")
    if size != -1 and (not isinstance(size, int) or size <= 0 or size % NibbleFormat.column_group):
        raise Unreadable(f"groups of {size}")
    return None if size == -1 else size
