"""`soar bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from soar.cli.flags import EngineFlags, FlagGroup, Keywords
from soar.runtime.errors import SoarError
from soar.tools.bench.options import LoadOptions


def bench(
    model: Annotated[str | None, Argument(metavar="[PATH]", help="An artifact, a model folder or a hub id.")] = None,
    workload: Annotated[
        list[str] | None,
        Option(help="start, decode, latency, sampling, throughput, long or turn. By default, all. May be repeated."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer repeats, and only decode and latency.")] = False,
    json_file: Annotated[Path | None, Option("--json", help="Also write the results to this file.")] = None,
    chart: Annotated[Path | None, Option(help="Also draw the results in this SVG file.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each kernel of a few steps instead.")] = False,
    step: Annotated[
        list[str] | None,
        Option(help="A step to profile, as SEQUENCESxTOKENS+CONTEXT, such as 32x1+200. May be repeated."),
    ] = None,
    trace: Annotated[
        Path | None,
        Option(help="Where --profile writes its trace. By default a new file: soar-trace.json, soar-trace-2.json..."),
    ] = None,
    *,
    load: Annotated[Keywords, FlagGroup(LoadOptions)],
    engine: EngineFlags,
) -> None:
    """Measure speed on synthetic requests: a model's, with prefix caching off but for `turn`, or a server's."""
    if load["url"] and not model:
        from soar.tools.bench.load import benchmark

        raise Exit(benchmark(LoadOptions(**load), json_file))
    if load["url"] or not model:
        raise SoarError("Give either the PATH of a model to run, or the --url of a server to load.")
    from soar.tools.bench import command

    engine |= {"enable_prefix_caching": False}
    if profile or step:
        command.profile(model, engine, step, trace)
    else:
        command.benchmark(model, engine, workload, quick, json_file, chart)
