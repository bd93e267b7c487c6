"""A user's passes and kernels in `soar.compile`: they take effect, last through a rebuild, or are refused."""

import shutil
from dataclasses import replace

import pytest

import soar
from soar import SoarError, ops, pipeline
from soar.added_passes import runs_after
from soar.planning.executable import build
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text
from soar.targets import TARGETS
from tests.support.folders import contents
from tests.support.planted import edit_kernel, swap_activation, texts_of
from tests.support.small_graphs import assert_generates_like, graph_of

SAME_SILU = "norm_matvec_silu", "gate * intrinsics.sigmoid(gate)", "gate / (1.0 + tl.exp(-gate))"


@pytest.fixture
def compile(tiny, tmp_path):
    return lambda model=None, **options: soar.compile(
        model or tiny("llama").folder, tmp_path / "out", **{"target": "cpu"} | options
    )


@pytest.fixture
def edit(tiny, tmp_path):
    """Puts an edited kernel in tmp_path/mine."""
    return lambda *change: edit_kernel(texts_of(tiny("llama").artifact), tmp_path / "mine", *change)


def options(artifact):
    return Artifact(artifact).manifest["options"]


def idle(name, after):
    def function(graph, report):
        return graph

    function.__name__ = name
    return runs_after(after)(function)


def test_a_pass_runs_at_its_place_even_if_that_is_disabled(compile, tmp_path):
    added = [idle("last", "fuse_pointwise"), idle("second", "canonicalise"), idle("third", "canonicalise")]
    compile(add_pass=[*added, idle("first", "capture")], disable_pass="canonicalise", dump=tmp_path / "dumps")
    names = [path.stem[3:] for path in sorted((tmp_path / "dumps").glob("[0-9]*.txt"))]
    assert names[:5] == ["capture", "first", "second", "third", "recognise_norms"]
    assert names[names.index("fuse_pointwise") + 1] == "last"


def test_a_rebuild_keeps_a_pass_and_cannot_add_one(compile):
    first = contents(artifact := compile(add_pass=swap_activation))
    assert options(artifact)["added_passes"] == [{"name": "swap_activation", "after": "recognise_rotary"}]
    assert "added passes     swap_activation" in as_text(Artifact(artifact))
    assert any("gelu" in name for name in first) and not any("silu" in name for name in first)
    assert contents(compile(artifact)) == first
    with pytest.raises(SoarError, match="compile from the model"):
        compile(artifact, add_pass=swap_activation)


def _negate(graph):
    graph.outputs["logits"] = ops.pointwise("neg", [graph.outputs["logits"]], "float32")
    return graph


@pytest.mark.parametrize("after", ["capture", "pack_weights"])
def test_a_result_under_a_wrong_name_is_not_dropped(compile, after):
    @runs_after(after)
    def mine(graph, report):
        graph.output = ops.pointwise("neg", [graph.outputs["logits"]], "float32")
        return graph

    with pytest.raises((AttributeError, SoarError), match="'output'"):
        compile(add_pass=mine)


def _rename_weight(graph):
    next(node for node in graph.nodes() if node.op == "weight").attrs["name"] = "other"
    return graph


@pytest.mark.parametrize(
    ("after", "function", "cause"),
    [
        ("capture", lambda graph: None, "returned NoneType"),
        ("capture", lambda graph: graph_of(ops.take(graph.outputs["logits"], [0, 1])), "shape or the dtype"),
        ("pack_weights", lambda graph: graph_of(graph.outputs["logits"]), "must return the graph"),
        ("pack_weights", _rename_weight, "before pack_weights"),
        ("fuse_norms", _negate, "before fuse_norms"),
        ("select_kernels", _negate, "Choose from capture, canonicalise"),
    ],
)
def test_a_pass_that_breaks_the_rules(compile, after, function, cause):
    @runs_after(after)
    def mine(graph, report):
        return function(graph)

    with pytest.raises(SoarError, match=f"The pass mine .*{cause}"):
        compile(add_pass=mine)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (_negate, "@runs_after"),
        (idle("canonicalise", "capture"), "name of its own"),
        ([swap_activation] * 2, "name of its own"),
        (runs_after("capture")(lambda graph, report: graph), "with def"),
        ("nowhere.py", "not a file"),
    ],
)
def test_what_is_no_pass(compile, given, cause):
    with pytest.raises(SoarError, match=cause):
        compile(add_pass=given)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def mine(graph, report): ...", "adds no pass"),
        ("def mine(", "SyntaxError.*line 1"),
        ("from soar.added_passes import runs_after\n@runs_after\ndef mine(): ...", "takes the name of a pass"),
    ],
)
def test_a_file_with_no_pass(compile, text, cause, tmp_path):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(SoarError, match=f"mine.py .*{cause}"):
        compile(add_pass=tmp_path / "mine.py")


def test_a_kernel_is_replaced_and_nothing_else(compile, edit, tiny, tmp_path):
    shutil.copytree(tiny("llama").artifact / "kernels", tmp_path / "mine")  # those left as they are do not count
    path = tmp_path / "mine" / f"{edit(*SAME_SILU)}.py"
    text = path.read_text()
    path.write_text(text, "utf-8-sig", newline="\r\n")
    artifact = compile(kernels=tmp_path / "mine", dump=tmp_path / "dumps")
    changed = {name for name, _ in contents(artifact).items() - contents(tiny("llama").artifact).items()}
    assert changed == {f"kernels/{path.name}", "manifest.json"}
    assert options(artifact)["replaced_kernels"] == [path.stem]
    assert f"replaced kernels {path.stem}" in as_text(Artifact(artifact))
    assert texts_of(artifact)[path.stem] == texts_of(tmp_path / "dumps")[path.stem] == text
    assert_generates_like(tiny("llama").model, artifact, "interpreter", lengths=[2])


def test_a_rebuild_keeps_a_kernel_or_says_so(compile, edit, tiny, tmp_path, caplog):
    key = edit(*SAME_SILU)
    first = contents(artifact := compile(kernels=tmp_path / "mine"))
    (tmp_path / "mine" / f"{key}.py").unlink()
    assert contents(compile(artifact)) == first
    with pytest.raises(SoarError, match=f"{key}.py matches no kernel.*empty folder"):
        compile(artifact, target="sm80")
    assert contents(compile(artifact, kernels=tmp_path / "mine")) == contents(tiny("llama").artifact)
    assert f"drops the artifact's own {key}" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("gain_ptr, out_ptr):", "out_ptr, gain_ptr):", r"other parameters.*\(x_ptr, weight_ptr, gain_ptr, out_ptr\)"),
        ("out_ptr):", "out_ptr, extra=1):", "other parameters"),
        ("out_ptr):", "out_ptr: tl.constexpr):", "other parameters"),
        ("def norm_matvec_silu", "def mine", "must define norm_matvec_silu"),
        ("@triton.jit", "", "under @triton.jit"),
        ("result =", "result = =", "SyntaxError.*line"),
        ("import triton\n", "import trition\n", "trition"),
        ("intrinsics.sigmoid(", "tl.sigmund(", "(?s)does not build for cpu.*sigmund"),
        ("tl.arange(0, BLOCK_K)", "tl.arange(0, 63)", "(?s)does not build for cpu.*power of 2"),
    ],
)
def test_a_kernel_that_cannot_stand_in(compile, edit, old, new, cause, tmp_path):
    key = edit("norm_matvec_silu", old, new)
    with pytest.raises(SoarError, match=cause) as raised:
        compile(kernels=tmp_path / "mine")
    assert f"mine/{key}.py" in str(raised.value) and not (tmp_path / "out").exists()


def test_a_kernel_gets_its_own_cubin_or_a_clear_error(tiny, tmp_path):
    def cubin(files):
        planned = pipeline.plan(graph, target, kernels=files)
        own = [source for source in planned.sources if source.key == key]
        return build(replace(planned, sources=own), target).cubins[key]

    graph = Artifact(tiny("llama").artifact).graph()
    target = replace(TARGETS["sm80"], decode_buckets=(1,), mixed_buckets=(16,))
    texts = {source.key: source.text for source in pipeline.plan(graph, target).sources}
    key = edit_kernel(texts, tmp_path, "norm_matvec_silu", "* up", "* up * 2")
    assert cubin({key: tmp_path / f"{key}.py"}) != cubin({})
    nonsense = 'tl.inline_asm_elementwise("frob $0, $1;", "=f,f", [up], tl.float32, True, 1)'
    edit_kernel(texts, tmp_path, "norm_matvec_silu", "* up", f"* {nonsense}")
    with pytest.raises(SoarError, match=f"{key}.py does not build for sm80"):
        cubin({key: tmp_path / f"{key}.py"})


def test_a_folder_of_kernels_is_never_ignored_or_overwritten(compile, edit, tmp_path):
    mine = tmp_path / "mine"
    with pytest.raises(SoarError, match="not a folder"):
        compile(kernels=mine)
    mine.mkdir()
    with pytest.raises(SoarError, match=r"no \.py file"):
        compile(kernels=mine)
    key = edit(*SAME_SILU)
    with pytest.raises(SoarError, match=f"{key}.py matches no kernel"):
        compile(kernels=mine, disable_pass="fuse_norms")
    kernels = mine.rename(tmp_path / "kernels")
    with pytest.raises(SoarError, match="would overwrite"):
        compile(kernels=kernels, dump=tmp_path)
    assert (kernels / f"{key}.py").exists()
