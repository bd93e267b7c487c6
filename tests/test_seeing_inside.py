"""The examples in docs/guides/seeing-inside.md run, and print what the page shows."""

import logging
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from soar import cli
from tests.support.paths import ROOT

PAGE = (ROOT / "docs" / "guides" / "seeing-inside.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def run(line):
    program, *arguments = shlex.split(line)
    if program == "cat":
        return "".join(Path(name).read_text() for name in arguments)
    outcome = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert (program, outcome.exit_code) == ("soar", 0), outcome.output
    return outcome.stdout


def assert_shows(block, text):
    """`...` in the page stands for anything."""
    assert re.search(".*".join(re.escape(part.strip("\n")) for part in block.split("...")), text, re.DOTALL), text


def without_figures(text):
    """The workspace, and all that follows from it, moves with tile sizes."""
    return re.sub(r" +\d[\d,.]*", " N", text)


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("soar"), "handlers", [])  # the command sets them for its whole process


@pytest.mark.slow
def test_the_examples(here):
    explained, _, summary = map(run, blocks("sh")[0].splitlines())
    shown, graph = blocks("text")
    assert_shows(without_figures(shown), without_figures(explained))
    assert_shows(graph, next(Path("dumps").glob("*_fuse_pointwise.txt")).read_text())
    assert "rms_norm: fired 33x" in summary and "+++ 02_recognise_norms.txt" in summary
    assert Path("dumps/report.html").is_file()


def test_a_card_that_is_described(here, tiny):
    text = run(f"soar explain {tiny('llama').folder} --memory 48 --bandwidth 696 --target sm86 --dtype bfloat16")
    assert "On your card: 48 GB and 696 GB/s (your figures)" in text and "for one token on sm86" in text
    assert "--dtype bfloat16 --max-model-len 1024 --max-num-seqs 1" in text
