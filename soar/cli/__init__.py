"""The `soar` command. Each subcommand imports what it needs, so that serving never loads the compiler."""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import soar
from soar.cli.flags import (
    AddPass,
    DisablePass,
    DownloadDir,
    Dtype,
    Kernels,
    KvCacheDtype,
    Model,
    Revision,
    TensorParallelSize,
    WeightFormat,
    engine_flags,
    load_flags,
    sampling_flags,
    server_flags,
    verify_flags,
    with_flags,
)
from soar.runtime.errors import LostRankError, SoarError, explain_missing_packages

if TYPE_CHECKING:
    from soar import LLM, SamplingParams
    from soar.runtime.llm import Prompt

app = typer.Typer(
    help="Compile language models to Triton kernels, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"soar {soar.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    logger = logging.getLogger("soar")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]


@app.command("compile")
def compile_command(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder, a hub id, or an artifact to rebuild.")],
    output: Annotated[str, Option("--output", "-o", help="The artifact's folder.")],
    target: Annotated[list[str] | None, Option(help="auto, cpu, sm80, sm86, sm89 or sm90. May be repeated.")] = None,
    dtype: Dtype = "auto",
    weight_format: WeightFormat = "auto",
    kv_cache_dtype: KvCacheDtype = "auto",
    deterministic: Annotated[
        bool | None, Option(help="The same logits for a request in any batch, a little slower.")
    ] = None,
    tensor_parallel_size: TensorParallelSize = None,
    dump: Annotated[str | None, Option(help="A folder for each pass's graph, the kernels and a report.")] = None,
    disable_pass: DisablePass = None,
    add_pass: AddPass = None,
    kernels: Kernels = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Store no weights; fill them at load.")] = False,
    tune: Annotated[bool, Option("--tune", help="Time tile sizes on this GPU, and keep the best.")] = False,
    tune_seconds: Annotated[float, Option(help="When tuning stops trying new shapes.")] = 120.0,
    max_num_batched_tokens: Annotated[int | None, Option(help="Add a bucket for steps above 8192 tokens.")] = None,
    revision: Revision = None,
    download_dir: DownloadDir = None,
) -> None:
    """Compile a model into an artifact. This needs no GPU."""
    from soar.runtime.artifact.reader import Artifact
    from soar.runtime.artifact.summary import headline

    soar.compile(
        model,
        output,
        target=target or "auto",
        dtype=dtype,
        weight_format=weight_format,
        kv_cache_dtype=kv_cache_dtype,
        deterministic=deterministic,
        tensor_parallel_size=tensor_parallel_size,
        dump=dump,
        disable_pass=disable_pass or (),
        add_pass=add_pass or (),
        kernels=kernels,
        random_weights=random_weights,
        tune=tune,
        tune_seconds=tune_seconds,
        max_num_batched_tokens=max_num_batched_tokens,
        revision=revision,
        download_dir=download_dir,
    )
    print(f"Wrote {output}: {headline(Artifact(output))}")


@app.command()
@with_flags("engine", engine_flags)
@with_flags("sampling", sampling_flags)
def generate(
    model: Model,
    prompt: Annotated[str, Option("--prompt", "-p", help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Print the reply to one prompt as it is generated."""
    llm, params = _start(model, engine, sampling)
    _print_reply(llm, llm.chat_prompt([{"role": "user", "content": prompt}]) if chat else prompt, params)


@app.command()
@with_flags("engine", engine_flags)
@with_flags("sampling", sampling_flags)
def chat(
    model: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model. /clear forgets the conversation; /exit or Ctrl-D ends it."""
    llm, params = _start(model, engine, sampling)
    opening = [{"role": "system", "content": system}] if system else []
    llm.chat_prompt([*opening, {"role": "user", "content": "Hello"}])  # a model with no template is refused now
    messages = opening
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _print_reply(llm, llm.chat_prompt(asked), params)}]
            except SoarError as error:
                print(f"error: {error} Type /clear to start again.", file=sys.stderr)


@app.command()
@with_flags("engine", engine_flags)
@with_flags("server", server_flags)
def serve(
    model: Model,
    data_parallel_size: Annotated[
        int, Option("--data-parallel-size", "-dp", help="The replicas behind the one address. More than 1 needs Ray.")
    ] = 1,
    *,
    server: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Serve a model behind the OpenAI API."""
    from soar.runtime.replicas import local
    from soar.runtime.server import process
    from soar.runtime.server.options import ServerOptions

    server["served_model_name"] = server["served_model_name"] or model
    if data_parallel_size != 1:
        raise typer.Exit(local.serve(model, engine, ServerOptions(**server), data_parallel_size))
    raise typer.Exit(process.serve(model, engine, ServerOptions(**server)))


@app.command()
def explain(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder, a hub id or an artifact.")],
    card: Annotated[str | None, Option(help="A GPU, such as h100 or l4. By default, a table of all.")] = None,
    memory: Annotated[float | None, Option(help="The GB of a card that is not in the table.")] = None,
    bandwidth: Annotated[float | None, Option(help="Its GB/s.")] = None,
    target: Annotated[str | None, Option(help="Its target: sm80, sm86, sm89 or sm90.")] = None,
    context: Annotated[int | None, Option(help="The tokens of each sequence. By default, at most 4096.")] = None,
    concurrency: Annotated[int, Option(help="The sequences that run at once.")] = 1,
    dtype: Dtype = "auto",
    kv_cache_dtype: KvCacheDtype = "auto",
    revision: Revision = None,
    download_dir: DownloadDir = None,
) -> None:
    """Show a model's kernels, memory and speed limit, and what fits on a card. This needs no weights and no GPU."""
    from soar.tools.explain.cards import find_card

    found = find_card(card, memory, bandwidth, target)  # a bad flag is refused before the slow imports
    from soar.tools.explain.command import explain

    print(explain(model, found, context, concurrency, dtype, revision, download_dir, kv_cache_dtype))


@app.command("inspect")
def inspect_command(
    artifact: Annotated[str, Argument(metavar="DIR", help="An artifact.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check an artifact's files, and describe it."""
    from soar.runtime.artifact import summary
    from soar.runtime.artifact.reader import Artifact

    opened = Artifact(artifact)
    for name in opened.files:
        opened.checked(name)
    print(json.dumps(summary.describe(opened), indent=2) if as_json else summary.as_text(opened))


@app.command()
@with_flags("options", verify_flags)
def verify(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder or a hub id.")], *, options: dict[str, Any]
) -> None:
    """Check every pass, every kernel and the whole against transformers, and name the first that departs."""
    from soar.tools.verify.command import verify

    raise typer.Exit(verify(model, **{name: value for name, value in options.items() if value is not None}))


@app.command()
@with_flags("engine", engine_flags)
@with_flags("load", load_flags)
def bench(
    model: Annotated[str | None, Argument(metavar="[PATH]", help="An artifact, a model folder or a hub id.")] = None,
    url: Annotated[str | None, Option(help="Load this OpenAI-compatible server instead of running PATH.")] = None,
    workload: Annotated[
        list[str] | None, Option(help="start, decode, latency, sampling, throughput or long. May be repeated.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer repeats, and only decode and latency.")] = False,
    json_file: Annotated[Path | None, Option("--json", help="Also write the results to this file.")] = None,
    chart: Annotated[Path | None, Option(help="Also draw them in this SVG file.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each kernel of a few steps instead.")] = False,
    step: Annotated[
        list[str] | None, Option(help="A step to profile, as SEQUENCESxTOKENS+CONTEXT. May be repeated.")
    ] = None,
    trace: Annotated[
        Path | None, Option(help="Where --profile writes its trace. By default, a new soar-trace[-N].json.")
    ] = None,
    *,
    load: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Measure speed on synthetic requests: a model's, with prefix caching off, or a server's."""
    if url and not model:
        from soar.tools.bench.load import Load, benchmark

        raise typer.Exit(benchmark(Load(url, **load), json_file))
    if url or not model:
        raise SoarError("Give either the PATH of a model to run, or the --url of a server to load.")
    from soar.tools.bench import command

    engine |= {"enable_prefix_caching": False}
    if profile or step:
        command.profile(model, engine, step, trace)
    else:
        command.benchmark(model, engine, workload, quick, json_file, chart)


@app.command()
def cache(
    action: Annotated[str, Argument(metavar="[list|prune]", help="What to do.")] = "list",
    everything: Annotated[bool, Option("--all", help="Prune all but measured tiles and artifacts in use.")] = False,
    max_size: Annotated[str | None, Option(help="Prune to this size, such as 20GB, in place of the bound.")] = None,
) -> None:
    """List or prune the cache of compiled models, graphs and kernels."""
    from soar.cli.cache import run

    print(*run(action, everything, max_size), sep="\n")


def _start(model: str, engine: dict[str, Any], sampling: dict[str, Any]) -> "tuple[LLM, SamplingParams]":
    given = {name: value for name, value in sampling.items() if value is not None}
    soar.SamplingParams(**given)  # a bad flag is refused before the slow part
    llm = soar.LLM(model, seed=None, **engine)
    return llm, replace(soar.SamplingParams(temperature=0), **llm.generation_defaults | given)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _print_reply(llm: "LLM", prompt: "Prompt", params: "SamplingParams") -> str:
    shown = ""
    for result in llm.stream(prompt, params):
        reply = result.outputs[0]
        print(reply.text[len(shown) :], end="", flush=True)
        shown = reply.text
    print()
    if reply.finish_reason == "error":
        raise SoarError("The model's logits are not finite. Check its weights, or try --dtype bfloat16.")
    return shown


def main() -> None:
    try:
        with explain_missing_packages("This command"):
            app(prog_name="soar")
    except (SoarError, LostRankError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SoarError) else 1)
