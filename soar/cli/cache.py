"""`soar cache`."""

from typing import Annotated

from typer import Argument, Option

from soar.runtime.checks import choice
from soar.runtime.errors import SoarError


def cache(
    action: Annotated[str, Argument(metavar="[list|prune]", help="What to do.")] = "list",
    everything: Annotated[bool, Option("--all", help="Prune all but measured tiles and artifacts in use.")] = False,
    max_size: Annotated[str | None, Option(help="Prune to this size, such as 20GB, in place of the bound.")] = None,
) -> None:
    """List or prune the cache of compiled models, graphs and kernels."""
    from soar.runtime.disk_cache.pruning import cache_bound, parse_size
    from soar.tools.cache import show, shrink

    if choice("action", action, ("list", "prune")) == "list":
        if everything or max_size is not None:
            raise SoarError("--all and --max-size are for soar cache prune.")
        show()
    elif max_size is None:
        shrink(0 if everything else cache_bound())
    elif everything:
        raise SoarError("Give either --all or --max-size.")
    else:
        shrink(parse_size("--max-size", max_size))
