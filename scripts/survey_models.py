"""Compares a tiny model of every causal-LM and multimodal type with transformers, and writes the supported-models page.

    python -m scripts.survey_models                 # every type that has no result yet, then the page
    python -m scripts.survey_models llama gemma2    # these again

It exits with status 1 if any type is wrong, or ends in an error that is not a refusal.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

import soar
from scripts.tiny_configs import full_config, tiny_config
from soar.models.kinds import check_kind, skeleton
from tests.support.hybrids import hybrid_model
from tests.support.small_graphs import assert_generates_like

ROOT = Path(__file__).parent.parent
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES})
MAX_PARAMETERS = 1 << 27  # of a tiny model, whose config may have sizes under names that are not known
KINDS = {  # a phrase of a refusal, and the row of the page that lists its types
    "carries a state": "A state that its own code carries",
    "other media": "Generates other media than text",
    "takes no position_ids": "Takes no positions",
    "encoder-decoder": "Encoder-decoder",
    "attends outside": "Attention outside transformers' attention interface",
    "no checkpoint holds": "A buffer that no checkpoint holds",
}
INTRODUCTION = """\
# Supported models

<!-- Written by `make survey`. Do not edit. -->

This page lists the {count} causal-LM and multimodal types of transformers {version}, by the `model_type` in its
`config.json`. SOAR judges a model by its config and its traced code, not by this list, so a checkpoint with unusual
settings may fare otherwise. [Models](models.md) gives the rules.

## Right ({right})

A tiny model with random weights gives transformers' log-probabilities to 1e-4 in float32, in prefill and in decode, on
the `cpu` backend and from the emitted kernels in Triton's interpreter. Recurrent layers are given slow decays, so that
a lost state would show. No trained model with such layers has been run.
"""


class SurveyResult(NamedTuple):
    """The survey keeps one result for each model type."""

    verdict: str  # right, refused, untried, wrong or crashed
    detail: str = ""


def survey(model_type: str, folder: Path) -> SurveyResult:
    """Compiles a tiny model of one type in `folder`, and compares both CPU backends with transformers."""
    try:
        check_kind(full_config(model_type), "It")  # at full depth, where it has every kind of layer
        config = tiny_config(model_type)
        if (size := skeleton(config).num_parameters()) > MAX_PARAMETERS:
            return SurveyResult("untried", f"It still has {size:,} parameters.")
        model = hybrid_model(config)
        model.save_pretrained(folder / "model")
    except Exception as error:
        if isinstance(error, soar.SoarError) and error.__cause__ is None:
            return _refused(error)
        return SurveyResult("untried", _first_line(error.__cause__ or error))
    try:
        artifact = soar.compile(folder / "model", folder / "artifact", target="cpu")
    except soar.SoarError as error:
        return _refused(error)
    try:
        assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))
        assert_generates_like(model, artifact, "interpreter", lengths=(13,))
    except AssertionError as error:
        return SurveyResult("wrong", " ".join(str(error).split()))
    return SurveyResult("right")


def _refused(error: soar.SoarError) -> SurveyResult:
    return SurveyResult("refused", re.sub(r"^It \(.*?\)", "It", str(error)))


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def page(results: Mapping[str, SurveyResult]) -> str:
    """Returns the supported-models page as Markdown."""

    def having(verdict: str) -> dict[str, str]:
        return {name: result.detail for name, result in sorted(results.items()) if result.verdict == verdict}

    refused = having("refused")
    kinds = {title: [name for name in refused if phrase in refused[name]] for phrase, title in KINDS.items()}
    others = {name: reason for name, reason in refused.items() if not any(name in names for names in kinds.values())}
    parts = [
        INTRODUCTION.format(count=len(results), version=transformers.__version__, right=len(having("right"))),
        _names(list(having("right"))) + "\n",
        _table("Refused by kind", "kind | types", {title: _names(names) for title, names in kinds.items()}),
    ]
    sections = {"Refused for another reason": others, "Not tried: no tiny model could be built": having("untried")}
    for title, rows in (sections | {"Wrong": having("wrong"), "Crashed": having("crashed")}).items():
        if rows:
            parts.append(_table(f"{title} ({len(rows)})", "type | why", {f"`{name}`": rows[name] for name in rows}))
    return "\n".join(parts)


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(title: str, header: str, rows: Mapping[str, str]) -> str:
    escaped = {key: re.sub(r"([|<*])", r"\\\1", text) for key, text in rows.items()}
    return f"## {title}\n\n| {header} |\n|---|---|\n" + "".join(
        f"| {key} | {text} |\n" for key, text in escaped.items()
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types to try again")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / f"survey-{transformers.__version__}.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "reference" / "supported-models.md")
    given = parser.parse_args(arguments)
    if unknown := set(given.types) - set(TYPES):
        parser.error(f"transformers has no causal-LM or multimodal type {', '.join(sorted(unknown))}")
    given.results.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(given.results.read_bytes()) if given.results.exists() else {}
    results = {name: SurveyResult(*result) for name, result in saved.items()}
    for name in given.types or [name for name in TYPES if name not in results]:
        results[name] = _guarded_survey(name)
        given.results.write_text(json.dumps(results, indent=1))
        print(name, *results[name], flush=True)
    if results.keys() == set(TYPES):
        given.page.write_text(page(results), "utf-8")
    return int(any(result.verdict in ("wrong", "crashed") for result in results.values()))


def _guarded_survey(model_type: str) -> SurveyResult:
    torch.compiler.reset()  # Dynamo keeps every model that it has seen
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            return survey(model_type, Path(folder))
        except Exception as error:
            traceback.print_exc()
            return SurveyResult("crashed", _first_line(error))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("soar").setLevel(logging.ERROR)
    sys.exit(main())
