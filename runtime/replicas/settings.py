"""The arguments of the application builder: the flags of `soar serve`, the model and the number of replicas."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from soar.runtime.checks import integer
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.errors import SoarError
from soar.runtime.options import LLMOptions, Options, option
from soar.runtime.server.options import ServerOptions

RAYS_OWN = {"host", "port"}


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions(Options):
    """The arguments that `soar serve` has no flag for."""

    model: str = option(
        "", "An artifact, a model folder or a hub id. A path must be valid on every machine, so make it absolute."
    )
    num_replicas: int = option(1, "The number of engines behind the one address.", integer(1))


@dataclass(frozen=True)
class DeploymentSettings:
    """All that a deployment starts from. It is checked here, since a replica is slow to report an error."""

    model: str
    num_replicas: int
    engine: LLMOptions
    server: ServerOptions

    def __post_init__(self) -> None:
        if self.engine.speculative_config is not None:
            SpeculativeConfig.read(self.engine.speculative_config)

    @classmethod
    def read(cls, args: Mapping[str, Any]) -> Self:
        if RAYS_OWN & args.keys():
            raise SoarError("Ray's proxy has the host and the port. Set them in Serve's http_options.")
        specs = *ReplicaOptions.specs(), *LLMOptions.specs(), *ServerOptions.specs()
        known = {spec.name for spec in specs if spec.has_flag} - RAYS_OWN
        if unknown := [str(name) for name in args if name not in known]:
            raise SoarError(f"Replicas do not take {', '.join(unknown)}. They take {', '.join(sorted(known))}.")
        own = ReplicaOptions(**_given(ReplicaOptions, args))
        if not own.model:
            raise SoarError("Replicas need model=PATH: an artifact, a model folder or a hub id.")
        engine = LLMOptions(seed=None, **_given(LLMOptions, args))
        server = ServerOptions(**_given(ServerOptions, args)).with_defaults(own.model)
        return cls(own.model, own.num_replicas, engine, server)


def _given(group: type[Options], args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that belong to a group, each in its option's type."""
    specs = (spec for spec in group.specs() if args.get(spec.name) is not None)
    return {spec.name: _convert(spec.name, args[spec.name], spec.flag_type) for spec in specs}


def _convert(name: str, value: Any, kind: type) -> Any:
    """`serve run` gives every value as text. Python and config files give it with its type."""
    if kind is list:
        if name == "api_key" and not isinstance(value, list | tuple):
            value = [value]  # a key may hold a comma, and its halves are no keys
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise SoarError(f"{name} must be a list, or text with commas.")
        return [_convert(name, item, str) for item in items]
    if kind is str and name != "speculative_config":  # which may be a mapping too
        if not isinstance(value, str | os.PathLike):
            raise SoarError(f"{name} must be text, not {type(value).__name__}. In YAML, put it in quotes.")
        return os.fspath(value)
    if kind is not str and isinstance(value, str):
        with suppress(ValueError):  # the option's own check says what is wrong
            return json.loads(value.lower())
    return value
