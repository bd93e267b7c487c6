"""When the compiler itself fails, it saves the last good graph and the command."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import soar
from soar import SoarError, cli, failures, model_sources, pipeline
from soar.added_passes import runs_after
from soar.runtime.artifact.reader import Artifact
from soar.runtime.disk_cache.pruning import prune
from soar.runtime.graph import Graph
from tests.support.families import logits
from tests.support.small_graphs import TOKENS, assert_close, evaluate

VANDAL = """
from soar.added_passes import runs_after

@runs_after("recognise_norms")
def vandal(graph, report):
    graph.outputs["logits"].inputs.clear()
    return 1 / 0
"""


@pytest.fixture
def fail(tiny, tmp_path, monkeypatch):
    """Compiles, and gives the note on the error and the folder that it names."""

    def fail(**options):
        with pytest.raises(ZeroDivisionError) as raised:
            soar.compile(tiny("llama").folder, "my artifact", target="cpu", **options)
        (note,) = raised.value.__notes__
        return note, Path(note.rpartition(" in ")[2])

    monkeypatch.chdir(tmp_path)
    return fail


def divide_by_zero(*_):
    return 1 / 0


def test_a_pass_that_fails_halfway_through_its_edits(fail, tiny, tmp_path, monkeypatch):
    Path("my pass.py").write_text(VANDAL)
    note, folder = fail(add_pass="my pass.py", disable_pass="fuse_norms", random_weights=True)
    assert "after recognise_norms" in note and not Path("my artifact").exists()
    graph, model = Graph.from_json(json.loads((folder / "graph.json").read_text())), tiny("llama").model
    assert_close(evaluate(graph, model.state_dict()), logits(model, TOKENS))
    assert "norm(" in next(folder.glob("*recognise_norms.txt")).read_text()
    assert "in vandal" in (folder / "error.txt").read_text()

    change_folder, command = map(shlex.split, (folder / "command.sh").read_text().splitlines())
    assert change_folder == ["cd", str(tmp_path)] and {"fuse_norms", "--random-weights"} < set(command)
    monkeypatch.setattr(sys, "argv", command)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(cli.logging.getLogger("soar"), "handlers", [])
    with pytest.raises(ZeroDivisionError):
        cli.main()


def test_a_failure_after_the_passes_saves_the_fused_graph(fail, tiny, monkeypatch):
    stored = Artifact(tiny("llama").artifact).checked("graph.json")
    monkeypatch.setattr(pipeline, "with_replacements", lambda *_: 1 / 0)
    note, folder = fail()
    assert "after assign_block_tables" in note
    assert json.loads((folder / "graph.json").read_text()) == json.loads(stored.read_text())


def test_a_failure_before_any_graph(fail, monkeypatch):
    monkeypatch.setattr(model_sources, "captured_graph", divide_by_zero)
    note, folder = fail()
    assert "before it had a graph" in note
    assert {path.name for path in folder.iterdir()} == {"command.sh", "error.txt"}


def test_pruning_removes_a_failure_but_not_what_was_added(fail, tiny, tmp_path, monkeypatch):
    tiny("llama")
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_sources, "captured_graph", divide_by_zero)
    (_, plain), (_, annotated) = fail(), fail()
    (annotated / "notes.txt").touch()
    (own := plain.with_name("20200101-000000-mine")).mkdir()
    (own / "error.txt").touch()
    assert {entry.path for entry in prune(0)} == {plain, annotated}
    assert set(plain.parent.rglob("*")) == {annotated, annotated / "notes.txt", own, own / "error.txt"}


def test_the_command_says_what_it_cannot_name(fail):
    _, folder = fail(add_pass=runs_after("capture")(divide_by_zero))
    assert "# soar.compile was also given add_pass='divide_by_zero'" in (folder / "command.sh").read_text()


def test_a_failure_to_save_does_not_hide_the_first(fail, monkeypatch):
    monkeypatch.setattr(failures, "cache_folder", lambda kind: Path("nowhere"))
    assert "so did saving its graph" in fail(add_pass=runs_after("capture")(divide_by_zero))[0]


def test_a_success_or_a_mistake_runs_no_pass_twice_and_saves_nothing(tiny, tmp_path, monkeypatch):
    @runs_after("capture")
    def count(graph, report):
        runs.append(graph)
        return graph if len(runs) == 1 else None

    runs = []
    monkeypatch.setattr(failures, "cache_folder", lambda kind: tmp_path)
    soar.compile(tiny("llama").folder, tmp_path / "out", target="cpu", add_pass=count)
    with pytest.raises(SoarError):
        soar.compile(tiny("llama").folder, tmp_path / "out", target="cpu", add_pass=count)
    assert len(runs) == 2 and list(tmp_path.iterdir()) == [tmp_path / "out"]
