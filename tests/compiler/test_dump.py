"""Dumps are numbered, the same on every run, and change only where a pass changed the graph."""

import multiprocessing
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import soar
from soar import SoarError, ops, pipeline
from soar.dump import Dump
from soar.dump.folder import RECORD, DumpFolder
from soar.dump.layers import spans
from soar.dump.listing import Listing, Names
from soar.dump.plans import fold_repeats
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import describe
from soar.runtime.graph import in_order
from tests.support.families import tiny_config
from tests.support.folders import contents
from tests.support.small_graphs import f, graph_of, hidden, project


def read(folder):
    """Without the two files that hold times, and the record of their checksums."""
    files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}
    return {name: text for name, text in files.items() if name not in ("summary.txt", "report.html", RECORD)}


def dump(model, folder, **options):
    soar.compile(model, folder / "artifact", target="cpu", dump=folder / "dump", **options)
    return read(folder / "dump")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("dump")


@pytest.fixture(scope="module")
def files(tiny, home):
    return dump(tiny("llama").folder, home)


def headings(text):
    return re.findall(r"^for L in (.*):$", text, re.MULTILINE)


def graphs(files):
    return [text for name, text in sorted(files.items()) if re.fullmatch(r"\d\d_\w+\.txt", name)]


def stack(*layers):
    """A graph in which each function is a layer."""
    x = hidden()
    for number, layer in enumerate(layers):
        x = layer(x, f"layers.{number}")
        for node in in_order([x]):
            node.module = node.module or ("embedding" if node.op == "lookup" else f"layers.{number}")
    return graph_of(x)


def test_each_pass_has_a_numbered_file_and_a_diff(files):
    names = [f"{number:02}_{name}" for number, name in enumerate(pipeline.PLACES[1:], 1)]
    planning = enumerate(("bucket_shapes", "select_kernels", "plan_memory"), len(names) + 1)
    assert sorted(name for name in files if not name.startswith("kernels/")) == [
        *(f"{name}.txt" for name in ("00_capture", *names, *(f"{number}_{name}.cpu" for number, name in planning))),
        *(f"diffs/{name}.diff" for name in names),
    ]
    assert all("@triton.jit" in text for name, text in files.items() if name.startswith("kernels/"))


def test_a_second_capture_dumps_the_same_text(files, tiny, tmp_path, monkeypatch):
    folder = tiny("llama").folder
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    assert dump(folder, tmp_path) == files


def test_a_line_has_the_dtype_the_shape_the_module_and_the_source(files):
    line = "%L.o_proj.linear: fp32[T, 64] = linear(%L.self_attn.attention, model.layers.L.self_attn.o_proj.weight)"
    assert f"    {line}  # model.layers.L.self_attn.o_proj modeling_llama.py:" in files["00_capture.txt"]


def test_a_diff_holds_only_the_lines_that_its_pass_touches(files):
    changed = re.findall(r"^([-+]) +%(\S+):", files["diffs/02_recognise_norms.diff"], re.MULTILINE)
    assert ("+", "L.input_layernorm.norm") in changed and ("-", "L.input_layernorm.rsqrt") in changed
    assert all("norm." in name for _, name in changed)


def test_each_value_has_one_name_and_is_defined(files):
    for text in graphs(files):
        defined = re.findall(r"^ +(%\S+):", text, re.MULTILINE)
        assert len(defined) == len(set(defined)) > 20
        assert {re.sub(r"%(L-1|\d+)\.", "%L.", name) for name in re.findall(r"%[\w.-]+", text)} == {"%in", *defined}


def test_a_name_outlasts_the_nodes_before_it():
    graph, names = stack(lambda x, _: f("exp", f("exp", x))), Names()
    Listing(graph, names)
    graph.outputs["logits"].inputs = graph.outputs["logits"].inputs[0].inputs
    assert Listing(graph, names).lines[-1].startswith("    %L.exp_2:")


def test_equal_layers_are_folded_after_every_pass(files):
    assert [headings(text) for text in graphs(files)] == [["0-1"]] * len(pipeline.PLACES)
    assert "%in = %embed_tokens.lookup in 0; %L-1.add_2 in 1" in files["00_capture.txt"]


def test_layers_that_alternate_fold_by_kind(tmp_path):
    config = tiny_config("gemma2", num_hidden_layers=4, head_dim=16, intermediate_size=96, sliding_window=5)
    config.save_pretrained(tmp_path / "model")
    for text in graphs(dump(tmp_path / "model", tmp_path, random_weights=True)):
        assert headings(text) == ["0,2", "1,3"]
        assert text.count("window=5") == 1


def test_layers_that_differ_only_in_their_block_table_fold(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    tiny_config("gemma2", num_hidden_layers=3, layer_types=kinds, sliding_window=5).save_pretrained(tmp_path / "model")
    last = graphs(dump(tmp_path / "model", tmp_path, random_weights=True))[-1]
    assert headings(last) == ["0-1", "2"] and "table = 0 in 0; 1 in 1" in last and "slots[table]" in last


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, path, odd: f("mul", x, [1.0] * 15 + [2.0 + odd]),
        lambda x, path, odd: f("exp", ops.take(x, [3, 1, 2, 0, 4, 5, 6, *range(9, 16), 7 + odd, 8 - odd])),
        lambda x, path, odd: project(x, "layers.0.matrix" if odd else f"{path}.matrix"),
    ],
    ids=["constants", "columns", "shared weight"],
)
def test_a_layer_that_differs_is_not_folded(layer):
    graph = stack(*(lambda x, path, odd=odd: layer(x, path, odd) for odd in (0, 0, 0, 1, 0)))
    assert headings("\n".join(Listing(graph).lines)) == ["0-2,4", "3"]


def test_a_model_with_no_numbered_layers_is_written_whole():
    assert [line.split(":")[0].strip() for line in Listing(graph_of(f("exp", hidden()))).lines] == [
        "the model",
        "%lookup",
        "%exp",
    ]


@pytest.mark.parametrize(
    ("layers", "text"), [([3], "3"), (range(8), "0-7"), (range(1, 26, 2), "1,3,...,25"), ([0, 1, 2, 4, 5], "0-2,4-5")]
)
def test_spans(layers, text):
    assert spans(layers) == text


def test_launches_that_repeat_are_folded():
    assert [line.strip() for line in fold_repeats(list("xabababay"))] == ["x", "3 times:", "a", "b", "a", "y"]


def test_the_summary_counts_nodes_launches_and_time(files, home):
    table = (home / "dump" / "summary.txt").read_text().partition("\n\n")[0]
    rows = {name[3:]: cells for name, *cells in map(str.split, table.splitlines()[1:])}
    artifact = Artifact(home / "artifact")
    assert rows["fuse_pointwise"][:2] == [str(sum(bool(node.inputs) for node in artifact.graph().nodes())), "14"]
    assert int(rows["plan_memory.cpu"][0]) == sum(
        describe(artifact)["targets"]["cpu"]["launches_for_one_token"].values()
    )
    assert float(rows["capture"][2]) > 0


def test_the_summary_says_what_fired_and_why_a_rule_did_not(files, home, tiny, tmp_path):
    assert not re.search("declined|nearly", (home / "dump" / "summary.txt").read_text())
    dump(tiny("llama").folder, tmp_path, disable_pass="merge_projections")
    summary = (tmp_path / "dump" / "summary.txt").read_text()
    assert "read_from_pool: fired 2x" in summary
    where = r"declined at linear in model.layers.\{0-1\}.mlp.up_proj \(modeling_llama.py:\d+\)"
    assert re.search(f"norm_into_matmul: {where}: the normalised row has other readers", summary)
    assert "merge_projections" not in summary


# What a dump may remove


LOOKALIKES = ("00_stored.txt", "01_intro.txt", "diffs/07_old.diff", "kernels/mine_0123abcd.py", "notes.txt")


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def earlier(files, home, tmp_path):
    return shutil.copytree(home / "dump", tmp_path / "dump")


def test_a_new_dump_removes_the_last_one_and_nothing_else(files, tiny, tmp_path):
    for name in LOOKALIKES:
        put(tmp_path / "dump" / name)
    assert dump(tiny("llama").folder, tmp_path, disable_pass="fuse_norms").keys() - files.keys() - set(LOOKALIKES)
    assert dump(tiny("llama").folder, tmp_path) == files | dict.fromkeys(LOOKALIKES, "mine")


@pytest.mark.parametrize(
    "name", ["summary.txt", "report.html", "00_capture.txt", "diffs/01_canonicalise.diff", "diffs"]
)
def test_a_users_file_is_not_overwritten(tiny, tmp_path, name):
    put(tmp_path / "dump" / name)
    with pytest.raises(SoarError, match=f"would overwrite .*{name}.* give --dump a new folder"):
        dump(tiny("llama").folder, tmp_path)
    assert (tmp_path / "dump" / name).read_text() == "mine" and not (tmp_path / "artifact").exists()


def test_an_edited_kernel_is_kept(earlier, files, tiny, tmp_path):
    put(kernel := min(earlier.glob("kernels/*")))
    with pytest.raises(SoarError, match=kernel.name):
        dump(tiny("llama").folder, tmp_path)
    assert kernel.rename(tmp_path / "mine.py").read_text() == "mine"
    assert dump(tiny("llama").folder, tmp_path) == files


def test_an_edited_file_outlasts_any_number_of_dumps(earlier):
    put(earlier / "00_capture.txt")
    for _ in range(2):
        DumpFolder(earlier).write("other.txt", "theirs")
    assert read(earlier) == {"00_capture.txt": "mine", "other.txt": "theirs"}


@pytest.mark.parametrize("record", [None, b"", b"\xff\0 damaged"])
def test_a_dump_with_no_record_is_left_whole(earlier, record):
    (earlier / RECORD).unlink() if record is None else (earlier / RECORD).write_bytes(record)
    before = contents(earlier)
    with pytest.raises(SoarError, match=r"summary\.txt"):
        Dump(earlier)
    assert contents(earlier) == before


@pytest.mark.parametrize("name", ["kernels", "summary.txt"])
def test_nothing_is_removed_through_a_link(earlier, tmp_path, name):
    (earlier / name).symlink_to((earlier / name).rename(tmp_path / name))
    before = contents(tmp_path)
    with pytest.raises(SoarError, match=name):
        Dump(earlier)
    assert contents(tmp_path) == before and (earlier / name).is_symlink()


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "a.txt").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(SoarError, match=r"a\.txt"):
        DumpFolder(tmp_path).write("a.txt", "theirs")
    assert not (tmp_path / "elsewhere").exists()


def test_a_file_that_happens_to_be_the_same_stays_the_users(tmp_path):
    put(tmp_path / "a.txt")
    DumpFolder(tmp_path).write("a.txt", "mine")
    DumpFolder(tmp_path)
    assert read(tmp_path) == {"a.txt": "mine"}


@pytest.mark.parametrize("moment", ["write_bytes", "replace"])
def test_the_next_dump_clears_up_after_a_killed_one(tmp_path, moment):
    def killed():
        (folder := DumpFolder(tmp_path)).write("summary.txt", "first")
        setattr(Path, moment, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        folder.write("summary.txt", "second")

    (job := multiprocessing.get_context("fork").Process(target=killed)).start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    DumpFolder(tmp_path).write("a.txt", "theirs")
    assert contents(tmp_path).keys() == {"a.txt", RECORD}
