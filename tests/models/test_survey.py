"""The script that writes the supported-models page."""

import pytest

from scripts import survey_models
from soar.runtime.graph.pointwise import POINTWISE, Function


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(survey_models, "TYPES", ["bloom", "llama", "rwkv"])
    return lambda *types: survey_models.main([*types, f"--results={tmp_path}/all.json", f"--page={tmp_path}/page.md"])


def test_it_resumes_and_then_writes_the_page(run, tmp_path, capsys):
    assert run("rwkv") == 0 and not (tmp_path / "page.md").exists()
    assert run() == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["rwkv", "bloom", "llama"]
    right, by_kind = (tmp_path / "page.md").read_text().split("\n## ")[1:]
    assert "`llama`" in right and "| A state that its own code carries | `rwkv` |" in by_kind
    assert "| Attention outside transformers' attention interface | `bloom` |" in by_kind


def test_a_refusal_of_no_known_kind_is_listed_with_its_reason():
    page = survey_models.page({"odd": survey_models.SurveyResult("refused", "It takes <s>.")})
    assert page.endswith(
        "## Refused for another reason (1)\n\n| type | why |\n|---|---|\n| `odd` | It takes \\<s>. |\n"
    )


@pytest.mark.parametrize(("reference", "verdict"), [("relu", "wrong"), ("absent", "crashed")])
def test_a_planted_fault_fails_it(run, reference, verdict, monkeypatch, capsys):
    monkeypatch.setitem(POINTWISE, "silu", Function(POINTWISE["silu"].triton, reference))
    assert run("llama") == 1
    assert capsys.readouterr().out.startswith(f"llama {verdict}")
