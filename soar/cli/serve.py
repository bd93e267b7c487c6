"""`soar serve`."""

from typing import Annotated

from typer import Exit, Option

from soar.cli.flags import EngineFlags, FlagGroup, Keywords, ModelPath
from soar.runtime.options import LLMOptions
from soar.runtime.server.options import ServerOptions


def serve(
    model: ModelPath,
    data_parallel_size: Annotated[
        int, Option("--data-parallel-size", "-dp", help="The replicas behind the one address. More than 1 needs Ray.")
    ] = 1,
    *,
    server: Annotated[Keywords, FlagGroup(ServerOptions)],
    engine: EngineFlags,
) -> None:
    """Serve a model behind the OpenAI API."""
    from soar.runtime.replicas import local
    from soar.runtime.server import process

    server_options = ServerOptions(**server).with_defaults(model)
    engine_options = LLMOptions(seed=None, **engine)
    if data_parallel_size != 1:
        raise Exit(local.serve(model, engine_options, server_options, data_parallel_size))
    raise Exit(process.serve(model, engine_options, server_options))
