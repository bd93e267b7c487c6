"""The arguments of the application builder: the flags of `soar serve`, and the number of replicas."""

import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, Self, get_args, get_type_hints

from soar.runtime.backends import BACKENDS
from soar.runtime.checks import check_number, choice
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions, dtype_name, kv_cache_name, rank_count
from soar.runtime.server.options import ServerOptions

RAYS_OWN = {"host", "port"}


@dataclass(frozen=True)
class Settings:
    model: str
    num_replicas: int
    engine: dict[str, Any]  # the arguments of `LLM`
    server: ServerOptions

    def __post_init__(self) -> None:
        """Checks all that needs no model, since a replica is slow to start and to report an error."""
        _check_engine(self.engine)

    @classmethod
    def read(cls, args: Mapping[str, Any]) -> Self:
        if RAYS_OWN & args.keys():
            raise SoarError("Ray's proxy has the host and the port. Set them in Serve's http_options.")
        flags = import_module("soar.cli.flags")  # by name, because the runtime does not depend on the command line
        own, engine, server = (_values(group, args) for group in (_own_flags, flags.engine_flags, flags.server_flags))
        known = (own.keys() | engine.keys() | server.keys()) - RAYS_OWN
        if unknown := [str(name) for name in args if name not in known]:
            raise SoarError(f"Replicas do not take {', '.join(unknown)}. They take {', '.join(sorted(known))}.")
        if not own["model"]:
            raise SoarError("Replicas need model=PATH: an artifact, a model folder or a hub id.")
        server["served_model_name"] = server["served_model_name"] or own["model"]
        num_replicas = check_number("num_replicas", own["num_replicas"], 1, whole=True)
        return cls(own["model"], num_replicas, engine, ServerOptions(**server))


def _own_flags(model: str | None = None, num_replicas: int = 1) -> None:
    """The arguments that `soar serve` has no flag for."""


def _values(group: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each flag of a group, which is a function whose signature gives their types and defaults."""
    types = get_type_hints(group)
    return {
        name: flag.default if args.get(name) is None else _convert(name, args[name], types[name])
        for name, flag in inspect.signature(group).parameters.items()
    }


def _convert(name: str, value: Any, hint: Any) -> Any:
    """`serve run` gives every value as text. Python and config files give it with its type."""
    kinds = {hint, *get_args(hint)}
    if list[str] in kinds:
        if name == "api_key" and not isinstance(value, list | tuple):
            value = [value]  # a key may hold a comma, and its halves are no keys
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise SoarError(f"{name} must be a list, or text with commas.")
        return [_convert(name, item, str) for item in items]
    if str in kinds and name != "speculative_config":  # which may be a mapping too
        if not isinstance(value, str | os.PathLike):
            raise SoarError(f"{name} must be text, not {type(value).__name__}. In YAML, put it in quotes.")
        return os.fspath(value)
    if str not in kinds and isinstance(value, str):
        with suppress(ValueError):  # the option's own check says what is wrong
            return json.loads(value.lower())
    return value


def _check_engine(engine: dict[str, Any]) -> None:
    choice("backend", engine["backend"], BACKENDS)
    dtype_name(engine["dtype"])
    rank_count(engine["tensor_parallel_size"])
    kv_cache_name(engine["kv_cache_dtype"])
    EngineOptions(**{field.name: engine[field.name] for field in fields(EngineOptions) if field.name in engine})
    if engine["speculative_config"] is not None:
        SpeculativeConfig.read(engine["speculative_config"])
