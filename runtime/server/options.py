"""The server's settings and limits. docs/serving.md states each limit."""

import os
from dataclasses import dataclass, field
from functools import partial

from soar.runtime.checks import check_field, choice
from soar.runtime.errors import SoarError
from soar.runtime.server.tool_parser import STYLES

KEY_VARIABLES = "SOAR_API_KEY", "VLLM_API_KEY"

# Connections
SPARE_CONNECTIONS = 4096  # beyond `max_queued`
MAX_HEAD_BYTES = 64 << 10  # a request's first line and headers
MAX_PARTIAL_HEADS = 1024  # at a time; nearly every head comes whole, in one packet
HEAD_SECONDS = 30
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they never reuse a closing one
UNREAD_SECONDS = 120  # for which a client may take no byte of a reply that has filled the socket's buffers

# Bodies
BODY_SECONDS = 60
BODIES_IN_FLIGHT = 16  # of the largest size, or their bytes in smaller ones
LEAST_BYTES_IN_FLIGHT = 128 << 20
MAX_NESTING = 32
MAX_CONTAINERS = 250_000  # arrays and objects, which take 20 times the memory of their text
MAX_MESSAGES = 10_000
MAX_NAME_LENGTH = 1024  # of a cache salt or a request's id
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
LEAST_TOKENIZED = 1 << 18  # /tokenize takes this many tokens, or twice the context

# Accepted requests
REPLIES_IN_FLIGHT = 8  # of the largest size, or their bytes in smaller ones
LEAST_BYTES_ACCEPTED = 512 << 20


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `soar serve`, which describe them and give their defaults."""

    host: str
    port: int
    served_model_name: str
    api_key: list[str] | None = field(repr=False)
    allowed_origin: list[str] | None
    max_body_bytes: int
    max_choices: int
    max_queued: int
    shutdown_timeout: float
    tool_call_parser: str | None
    enable_auto_tool_choice: bool  # accepted for vLLM's command lines; tools are always on
    max_reply_bytes: int

    def __post_init__(self) -> None:
        """Checks each field, and takes the keys from the environment if none is given."""
        check = partial(check_field, self)
        check("port", 0, 65535, whole=True)
        check("max_body_bytes", 1, whole=True)
        check("max_reply_bytes", 1, whole=True)
        check("max_choices", 1, whole=True)
        check("max_queued", 0, whole=True)
        check("shutdown_timeout", 0)
        if self.tool_call_parser is not None:
            choice("--tool-call-parser", self.tool_call_parser, tuple(STYLES))
        given = [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()
        named = [("--api-key", key) for key in given]
        named = named or [(name, os.environ[name]) for name in KEY_VARIABLES if os.environ.get(name)]
        object.__setattr__(self, "api_key", [_checked_key(*pair) for pair in named])

    @property
    def max_bytes_in_flight(self) -> int:
        """The bound on all bodies together."""
        return max(BODIES_IN_FLIGHT * self.max_body_bytes, LEAST_BYTES_IN_FLIGHT)

    @property
    def max_bytes_accepted(self) -> int:
        """The bound on all accepted requests, or their replies, together."""
        return max(REPLIES_IN_FLIGHT * self.max_reply_bytes, LEAST_BYTES_ACCEPTED)


def _checked_key(source: str, key: str) -> str:
    if not key.strip():
        raise SoarError(f"{source} is empty. Give a key, or leave it out to serve without one.")
    if key != key.strip() or not key.isprintable():
        raise SoarError(f"{source} has a line break, or a space around it, which no header can carry. Remove it.")
    return key
