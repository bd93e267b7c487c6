"""`soar verify`, `soar explain` and dumps, on models with experts."""

import re
from functools import cache

import pytest
import torch
from transformers import AutoConfig

import soar
from scripts import tiny_configs
from soar import SoarError, ops
from soar.added_passes import runs_after
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import describe
from soar.runtime.backends import cuda
from soar.tools.explain.cards import CARDS
from soar.tools.explain.command import explain
from soar.tools.explain.sizing import Sizing
from soar.tools.verify import command, routes
from tests.support.families import EXPERT_FAMILIES, expert_config, random_model
from tests.support.fp8 import publish
from tests.support.planted import edit_kernel, texts_of
from tests.support.variants import FEW

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, **changes):
        random_model(expert_config(family, **changes)).save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return folder

    return save


@pytest.fixture(scope="module")
def qwen(saved):
    return saved("qwen3_moe", num_hidden_layers=1)


@pytest.fixture(scope="module")
def artifact(qwen, tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    return soar.compile(qwen, root / "artifact", target=FEW, dump=root / "dump")


@pytest.fixture
def verify(capsys, monkeypatch):
    """Gives the last line, and all the output."""

    def verify(model, **options):
        capsys.readouterr()
        command.verify(model, **{"target": [FEW], "tokens": 16} | options)
        out = capsys.readouterr().out
        return out.splitlines()[-1], out

    monkeypatch.setattr(cuda, "find_gpu", lambda: "there is no driver")
    return verify


@slow
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_no_alarm_in_16_bits(family, saved, verify):
    last, out = verify(saved(family), dtype="bfloat16", tokens=48)
    assert last == "Nothing departs." and re.search(r"ok +route_", out) and re.search("ok +choice of experts", out), out


@slow
def test_no_alarm_from_near_ties(saved, verify):
    last, out = verify(saved("qwen3_moe", num_experts=64, num_hidden_layers=3), dtype="bfloat16", tokens=96)
    assert last == "Nothing departs." and int(re.search(r"(\d+) of \d+ picks differ", out)[1]) > 0, out


@slow
def test_no_alarm_from_formats_or_a_cut(saved, verify, tmp_path):
    publish(random_model(expert_config("qwen2_moe")), tmp_path, (32, 32))
    assert verify(tmp_path, layers=1)[0] == "Nothing departs."
    assert verify(saved("mixtral"), weight_format="fp8", dtype="bfloat16")[0] == "Nothing departs."


@pytest.mark.parametrize(
    ("function", "old", "new", "cause"),
    [
        (
            "route",
            "tl.store(out_ptr",
            "ids = (ids + 1) % 7\n    tl.store(out_ptr",
            "picks scores that are not the largest",
        ),
        pytest.param("indexed_matvec_residual", "tl.load(ids_ptr", "6 - tl.load(ids_ptr", "is off by", marks=slow),
    ],
)
def test_a_kernel_that_picks_a_wrong_expert(function, old, new, cause, qwen, artifact, verify, tmp_path):
    key = edit_kernel(texts_of(artifact), tmp_path, function, old, new)
    last, out = verify(qwen, kernels=tmp_path)
    assert key in last and cause in out, out


@slow
def test_a_pass_that_picks_wrong_experts(qwen, verify):
    @runs_after("capture")
    def pick_the_least(graph, report):
        (topk,) = (node for node in graph.nodes() if node.op == "topk")
        topk.inputs = [ops.pointwise("neg", topk.inputs, "float32")]
        return graph

    last, out = verify(qwen, add_pass=[pick_the_least])
    assert last == "The first to depart is the pass pick_the_least." and "It chooses other experts" in out


@slow
def test_experts_that_are_stored_out_of_order(qwen, verify, monkeypatch):
    monkeypatch.setattr("soar.models.checkpoint.dot_natural_key", lambda key: [-ord(letter) for letter in key])
    monkeypatch.setattr("soar.models.conversion._check_experts", lambda *_: None)
    assert re.match(r"The first to depart is the stored weight .*experts", verify(qwen)[0])


def test_picks_are_compared_as_sets_and_pooled():
    ids = torch.rand(100, 16, generator=torch.Generator().manual_seed(0)).argsort()
    ours, reordered, last_wrong = ids[:, :4], ids[:, :4].flip(1), ids[:, [0, 1, 2, 9]]
    few_wrong = torch.cat([last_wrong[:8], ours[8:]])
    verdicts = [
        routes.compare_routes([[ours, ours]], [[ours, each]], 1e-4)[0] for each in (reordered, few_wrong, last_wrong)
    ]
    assert verdicts == [True, True, False]


def test_a_step_reads_the_experts_that_its_tokens_pick(artifact):
    stored = Artifact(artifact)
    sizing, expert = Sizing(stored.model, stored.graph(), stored.plan("cpu")), 3 * 48 * 64 * 4
    assert sizing.weights_read(1000) - sizing.weights_read(1) == (7 - 3) * expert
    assert sizing.weights_read(2) - sizing.weights_read(1) == pytest.approx(3 * 4 / 7 * expert, abs=1)


def test_explain_counts_active_weights_in_a_format_and_on_each_rank(qwen):
    text = explain(str(qwen), CARDS["h100"], weight_format="fp8", tensor_parallel_size=2)
    total = random_model(expert_config("qwen3_moe", num_hidden_layers=1)).num_parameters()
    active = int(re.search(r"About ([\d,]+) of them are active", text)[1].replace(",", ""))
    assert f"{total:,} parameters in fp8 and float32" in text and active == pytest.approx(
        total - 4 * 3 * 48 * 64, 0.002
    )
    assert "matmul 24 -> 64 by 3 of 7 experts, summed" in text and "indexed_matvec: rows 1" in text
    assert re.search(r"\n +8 +6.9 .* ms a step", text)
    assert "soar serve artifact " in text and text.endswith("--weight-format fp8 --tensor-parallel-size 2")
    with pytest.raises(SoarError, match="exact12 does not combine"):
        explain(str(qwen), weight_format="exact12", tensor_parallel_size=2)


@slow
def test_explain_counts_the_layers_that_share_a_cache(tmp_path):
    def figures(**changes):
        expert_config("gemma4_text:shared", **changes).save_pretrained(tmp_path)
        text = explain(str(tmp_path), CARDS["h100"], context=512)
        return re.search(r"\d+ layers, context", text)[0], re.search(r"and .* of KV", text)[0]

    assert figures() == figures(num_kv_shared_layers=0)


@slow
def test_inspect_and_verify_count_the_layers_that_share_a_cache(saved, verify, tmp_path):
    folder, layers = saved("gemma4_text:shared"), expert_config("gemma4_text:shared").num_hidden_layers
    artifact = Artifact(soar.compile(folder, tmp_path / "artifact", target=FEW))
    assert len(artifact.model.caches) < layers == describe(artifact)["model"]["layers"]
    assert f"layers: {layers};" in verify(folder)[1]


def test_a_dump_names_the_ids_and_the_shares(artifact):
    (listing,) = (artifact.parent / "dump").glob("*fuse_pointwise.txt")
    assert re.search(r"= indexed_linear\(.*down_proj, ids=%\S+topk, shares=%\S+, experts=7\)", listing.read_text())
    page = (artifact.parent / "dump/report.html").read_text()
    assert ">3 of 7 experts<" in page and ">top 3 of 7<" in page


@slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl_moe"])
def test_a_multimodal_model_can_be_cut(family, verify, tmp_path):
    settings = tiny_configs.tiny_config(family).to_dict()
    if family == "gemma4":
        settings["text_config"] = expert_config("gemma4_text:shared", hidden_size_per_layer_input=0).to_dict()
    config = AutoConfig.for_model(**settings)
    random_model(config).save_pretrained(tmp_path)
    layers = config.text_config.num_hidden_layers - 1
    last, out = verify(tmp_path, layers=layers)
    assert last == "Nothing departs." and layers > 0, out
