"""The programs of examples/ that need only a model."""

import re
import runpy

from tests.support.servers import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_quickstart(capsys):
    script = run("quickstart.py")
    lines = [
        re.fullmatch("Prompt: '(.+)', Generated text: (.+)", line) for line in capsys.readouterr().out.splitlines()
    ]
    assert [line[1] for line in lines] == script["prompts"]
    assert all(re.search("[a-z]{3}", line[2]) for line in lines)


def test_conversation(capsys):
    script = run("conversation.py")
    assert capsys.readouterr().out.startswith("The capital of France is Paris.\nContinent: Europe\n")
    assert [len(branch.messages) for branch in script["branches"]] == [6, 6]


def test_speculation(capsys):
    script = run("speculation.py")
    copied = capsys.readouterr().out.splitlines()[0]
    assert len(copied) > 60 and script["TEXT"].startswith("The" + copied) and script["counts"].accepted_tokens > 5


def test_structured_outputs(capsys):
    run("structured_outputs.py")
    assert capsys.readouterr().out == "{'city': 'Paris', 'country': 'France'}\nRome\n"
