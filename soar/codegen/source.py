"""Renders templates, and describes a kernel's source and its launches."""

import hashlib
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import jinja2
import sympy

from soar.formats.base import DENSE
from soar.formats.fp8 import FP8_MAX, LEAST_REACH
from soar.runtime.artifact import state
from soar.runtime.artifact.plan import Argument
from soar.runtime.engine.resident import layout as resident
from soar.runtime.graph import TOKENS, Node
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import STORED_DTYPES

RECORDS = (*state.RECORDS, state.Piece, state.Round, *resident.RECORDS)
ROWS = sympy.Symbol("rows", integer=True, positive=True)  # of a bucket


@dataclass(frozen=True)
class Signature:
    """A kernel's name and parameters. Templates know it as `kernel`."""

    name: str
    parameters: Mapping[str, str]  # Triton's type for each
    pdl: bool


@dataclass(frozen=True)
class Source:
    """A kernel, ready to build."""

    function: str
    text: str
    types: tuple[str, ...]
    warps: int
    stages: int
    handshake: str = field(default="", kw_only=True)  # the lines by which it runs together with other launches

    @cached_property
    def key(self) -> str:
        """The stem of its file's name. Equal kernels have the same."""
        content = repr((self.text, self.types, self.warps, self.stages))
        return f"{self.function}_{hashlib.sha256(content.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Collective:
    """What a call runs in place of a kernel, for ranks to communicate. Its `programs` are the bytes that each gives."""

    function: str

    @property
    def key(self) -> str:
        return self.function


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory that only the launches which name it use."""

    nbytes: sympy.Expr


@dataclass(frozen=True)
class Descriptor:
    """A matrix that a kernel reads through TMA."""

    node: Node | Scratch
    columns: int

    @classmethod
    def of(cls, value: "Value", columns: int) -> "Descriptor":
        assert isinstance(value, Node | Scratch)
        return cls(value, columns)


Value = Node | Columns | Scratch | Descriptor | Argument


@dataclass(frozen=True)
class Call:
    """A launch, before its sizes and addresses are known."""

    source: Source | Collective
    programs: sympy.Expr
    arguments: tuple[Value, ...]
    row_tile: int = 1  # it may read rows up to the next multiple of this
    follows: bool = False  # whether it runs at the same time as the launch ahead of it


def count_of(size: state.Step) -> Argument:
    return Argument("step", 4 * size)


def count_of_rows(node: Node) -> Argument:
    return count_of(state.Step.TOKENS if node.rows == TOKENS else state.Step.LOGIT_ROWS)


def pointer_type(dtype: str) -> str:
    return f"*{STORED_DTYPES[dtype].triton_name}"


def descriptor_type(dtype: str, rows: int, columns: int, layout: str = "") -> str:
    """Returns the type of a TMA descriptor. Only Gluon takes a layout."""
    return f"tensordesc<{STORED_DTYPES[dtype].triton_name}[{rows}, {columns}]{layout and ','}{layout}>"


def render(template: str, signature: Signature, warps: int, stages: int = 1, /, **values: Any) -> Source:
    """Renders kernels/TEMPLATE.py.j2. Given a `format`, the template also gets that format's macros as `weights`.

    The kernel can name the fields of the state's records, and any `strides`. Those that it does are defined above it.
    """
    if "format" in values:
        values["weights"] = _format_macros(values)
    text = _environment().get_template(f"{template}.py.j2").render(kernel=signature, **values)
    text = re.sub(rf"^ *{_NOTHING}(\n|$)", "", text, flags=re.MULTILINE).strip() + "\n"
    jit, language = ("@gluon.jit", "gl") if "@gluon.jit" in text else ("@triton.jit", "tl")
    known, words = _fields() | values.get("strides", {}), set(re.findall(r"\w+", text))
    if used := [name for name in known if name in words]:
        fields = "".join(f"{name} = {language}.constexpr({known[name]})\n" for name in used)
        text = text.replace(f"\n\n{jit}", f"\n{fields}\n\n{jit}", 1)
    if "intrinsics." not in text:
        text = text.replace("\nfrom soar.codegen import intrinsics\n", "")
    return Source(signature.name, text, tuple(signature.parameters.values()), warps, stages)


def _format_macros(values: dict[str, Any]) -> SimpleNamespace:
    dense, own = (_environment().get_template(each.macros).make_module(values) for each in (DENSE, values["format"]))
    return SimpleNamespace(**vars(dense) | vars(own))


def mask_arguments(*tests: str | None, other: float | None = None) -> str:
    """Returns the arguments that limit a load or a store to where all the given tests hold."""
    present = [test for test in tests if test]
    if not present:
        return ""
    joined = " & ".join(test if test.isidentifier() or len(present) == 1 else f"({test})" for test in present)
    return f", mask={joined}" + ("" if other is None else f", other={other}")


_NOTHING = "<nothing>"  # stands for a line that is left out


def _only(condition: object, line: str) -> str:
    return line.strip("\n") if condition else _NOTHING


def _block(text: str, indent: int = 4) -> str:
    """Places some lines where the first is already indented. No lines leave no blank line behind."""
    return textwrap.indent(text.strip("\n"), " " * indent).lstrip() or _NOTHING


def _field_name(member: IntEnum) -> str:
    return f"{type(member).__name__.upper()}_{member.name}"


@cache
def _fields() -> dict[str, int]:
    return {_field_name(member): int(member) for record in RECORDS for member in record}


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.ChoiceLoader(
        [jinja2.PackageLoader("soar.codegen", "kernels"), jinja2.PackageLoader("soar", "formats")]
    )
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["block"] = _block
    environment.globals |= state.describe() | {"only": _only, "masked": mask_arguments}
    environment.globals |= {"FP8_MAX": FP8_MAX, "LEAST_REACH": LEAST_REACH}
    for record in RECORDS:  # a field prints as its name, which `render` then defines
        environment.globals[record.__name__] = {member.name: _field_name(member) for member in record}
    return environment


@cache
def at_most(size: sympy.Expr, limit: int) -> sympy.Expr:
    """Returns the smaller of the two. Every layer asks again, and sympy takes milliseconds to compare the two."""
    return sympy.Min(size, limit)
