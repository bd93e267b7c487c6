"""The options of `soar bench --url`."""

import re
from dataclasses import dataclass

from soar.runtime.checks import integer, real
from soar.runtime.errors import SoarError
from soar.runtime.options import Options, option

URL = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/[!-~]*)?"


def _url(name: str, url: str) -> str:
    if not re.fullmatch(URL, url, re.ASCII):
        raise SoarError(f"--url must be like http://127.0.0.1:8000, not {url!r}.")
    return url


def _api_key(name: str, key: str) -> str:
    if key and not re.fullmatch("[!-~]+( +[!-~]+)*", key):
        raise SoarError("--api-key must be printable ASCII, with no space or line break around it.")
    return key


def _length(name: str, text: str) -> str:
    if not (found := re.fullmatch(r"(\d+)(?:-(\d+))?", text)) or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise SoarError(f"A length is a number of tokens or a range of them, such as 512 or 100-1024, not {text!r}.")
    return text


@dataclass(frozen=True)
class LoadOptions(Options):
    """The requests that are sent to a server. By default they are those of the offline throughput workload."""

    url: str = option(
        "", "Load this OpenAI-compatible server instead of running PATH, as the flags from here to --api-key say.", _url
    )
    requests: int = option(256, "How many requests to send.", integer(1))
    concurrency: int | None = option(
        None, "The most that are open at once. By default, all. A request's clock starts when it is sent.", integer(1)
    )
    rate: float | None = option(
        None, "Requests a second, as a Poisson process. By default there is no pause.", real(0, above=True)
    )
    input_len: str = option(
        "100-1024",
        "A prompt's tokens: a number, or a range to draw from. Each run has the same lengths, and new ids.",
        _length,
    )
    output_len: str = option("100-1024", "A reply's tokens: a number, or a range to draw from.", _length)
    temperature: float = option(0.6, "0 is greedy.", real(0))
    ignore_eos: bool = option(True, "Make each reply as long as was asked. Turn it off for a server that refuses that.")
    chat: bool = option(False, "Send words to the chat route, for a server that takes no token ids.")
    served_model_name: str | None = option(None, "The model to ask for. By default, the first that the server lists.")
    api_key: str | None = option(None, "The server's key.", _api_key)
