"""`soar compile` and `soar verify`."""

from typing import Annotated

from typer import Argument, Exit, Option

from soar.cli.flags import FlagGroup, Keywords
from soar.options import CompileOptions
from soar.runtime.errors import explain_missing_packages
from soar.tools.verify.options import VERIFIED_OPTIONS, VerifyOptions


def compile(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder, a hub id, or an artifact to rebuild.")],
    output: Annotated[str, Option("--output", "-o", help="The artifact's folder.")],
    *,
    options: Annotated[Keywords, FlagGroup(CompileOptions)],
) -> None:
    """Compile a model into an artifact. This needs no GPU."""
    from soar.runtime.artifact.reader import Artifact
    from soar.runtime.artifact.summary import headline

    with explain_missing_packages("soar.compile"):
        from soar import compiler

    compiler.compile(model, output, **options)
    print(f"Wrote {output}: {headline(Artifact(output))}")


def verify(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder or a hub id.")],
    *,
    checks: Annotated[Keywords, FlagGroup(VerifyOptions)],
    options: Annotated[Keywords, FlagGroup(CompileOptions, only=VERIFIED_OPTIONS)],
) -> None:
    """Check every pass, every kernel and the whole against transformers, and name the first that departs."""
    from soar.tools.verify.command import verify

    raise Exit(verify(model, **checks, **options))
