"""An MTP head against transformers' `MtpModel`. Wired wrongly it would give the right tokens, and no gain."""

import logging
import re
import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import soar
from soar import LLM, SamplingParams, SoarError
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text
from soar.runtime.cache.spec import PAGE_TOKENS
from tests.support.drafters import MTP, WithHead, record_guesses, worst_error
from tests.support.engines import exactly, fill_pool_with_nan, is_idle, tokens
from tests.support.families import (
    BOTH_KINDS,
    EXPERT_FAMILIES,
    MORE_FAMILIES,
    expert_config,
    greedy,
    random_prompts,
    tiny_config,
)
from tests.support.folders import edit_json
from tests.support.hybrids import hybrid_config
from tests.support.variants import FEW

slow = pytest.mark.slow
MODELS = {  # each one's config, and the layout of its head
    "qwen3_5": (lambda: hybrid_config("qwen3_5_text", tie_word_embeddings=True), "mtp"),
    "qwen3_5_moe": (lambda: hybrid_config("qwen3_5_moe_text"), "mtp"),
    "qwen3_next": (lambda: hybrid_config("qwen3_next"), "mtp"),
    "glm4_moe": (lambda: expert_config("glm4_moe"), "last layer"),
    "glm4_moe_lite": (lambda: expert_config("glm4_moe_lite"), "last layer"),
    "deepseek_v3": (lambda: expert_config("deepseek_v3"), "last layer"),
    "windows": (lambda: expert_config("gpt_oss", mtp_layer_types=["full_attention"]), "mtp"),
}
if "mellum" in transformers.CONFIG_MAPPING and hasattr(transformers.CONFIG_MAPPING["mellum"], "mtp_layer_types"):
    WINDOWED = EXPERT_FAMILIES["qwen3_moe"] | BOTH_KINDS | {"num_mtp_layers": 1}  # its head has a window too
    MODELS["mellum"] = lambda: tiny_config("mellum", **WINDOWED), "mtp"
FILE = "model.safetensors"
QUICK = "qwen3_5", "deepseek_v3"
EXACT = {"disable_pass": ["narrow_draft_output"]}
LIMITS = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "kv_cache_tokens": 2048, "enforce_eager": True}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Returns a family's oracle, its folder, and an artifact whose head has the model's own output matrix."""

    @cache
    def build(name):
        root, (config, layout) = tmp_path_factory.mktemp(name), MODELS[name]
        oracle = WithHead.random(config())
        folder = oracle.save(root / "model", layout)
        return oracle, folder, soar.compile(folder, root / "artifact", target=FEW, **EXACT)

    return build


def cases(*quick):
    every = [(name, backend) for name in MODELS for backend in ("cpu", "interpreter")]
    return [case if case in quick else pytest.param(*case, marks=slow) for case in every]


@pytest.mark.parametrize(("name", "backend"), cases(*((name, "cpu") for name in QUICK), ("qwen3_5", "interpreter")))
def test_logits_after_chunked_prefill_a_prefix_hit_and_a_rejection(name, backend, built, always, monkeypatch):
    oracle, _, artifact = built(name)
    llm = LLM(artifact, backend=backend, speculative_config=MTP, **LIMITS)
    fill_pool_with_nan(llm.engine.backend.drafter)
    guesses = record_guesses(llm, monkeypatch)
    first, ending, short = random_prompts([PAGE_TOKENS + 20, 5, 1])
    for prompts, hit in ([first], 0), ([first[: PAGE_TOKENS + 1] + ending, short], PAGE_TOKENS):
        results = llm.generate(prompts, exactly(7))
        assert tokens(results) == [greedy(oracle.model, prompt, 7) for prompt in prompts]
        assert results[0].num_cached_tokens == hit
    counts = llm.get_draft_counts()
    assert len(guesses) == counts.draft_tokens > counts.accepted_tokens + 9
    assert {len(guess.tokens) - guess.settled for guess in guesses} == {0, 1, 2}
    assert worst_error(guesses, oracle) < 2e-3


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="It cannot load Mellum's layout")
@pytest.mark.parametrize("name", QUICK)
def test_transformers_reads_the_oracle_from_the_same_checkpoint(name, built):
    oracle, folder, _ = built(name)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    torch.testing.assert_close(MtpModel.from_pretrained(model).layers.state_dict(), oracle.head.layers.state_dict())


def text(generator, sequences, length):
    """Each token follows from the two before it, so a head needs both its inputs. One in eight is noise."""
    ids = torch.randint(12, (sequences, length), generator=generator)
    is_noise = torch.rand(ids.shape, generator=generator) < 1 / 8
    for at in range(2, length):
        ids[:, at] = torch.where(is_noise[:, at], ids[:, at], (ids[:, at - 1] + ids[:, at - 2] + 1) % 12)
    return ids


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model and a head that have learnt a little, and their folder. The head learns only its first guess."""
    torch.manual_seed(0)
    oracle = WithHead.random(tiny_config("qwen3"))
    model, head = oracle
    weights = {*model.requires_grad_().parameters(), *head.requires_grad_().parameters()}
    optimiser, generator = torch.optim.Adam(weights, 4e-3), torch.Generator().manual_seed(0)
    for _ in range(150):
        ids = text(generator, 16, 24)
        hidden = oracle.hidden_states(ids[:, :-1])
        own = oracle.run_head(ids[:, 1:-1], hidden[:, :-1])
        pairs = (hidden, ids[:, 1:]), (own, ids[:, 2:])
        sum(torch.nn.functional.cross_entropy(model.lm_head(x).mT, wanted) for x, wanted in pairs).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.requires_grad_(False), head.requires_grad_(False)
    return oracle, oracle.save(tmp_path_factory.mktemp("trained") / "model", "mtp")


@pytest.fixture(scope="module")
def trained_artifact(trained):
    return soar.compile(trained[1], trained[1].with_name("artifact"), target=FEW, **EXACT)


PROMPTS = text(torch.Generator().manual_seed(1), 4, 6).tolist()


def accepted_by_round(llm, monkeypatch):
    counts, pacer = [], llm.engine.stepper._pacer
    monkeypatch.setattr(pacer, "record", lambda _, accepted: counts.extend(accepted))
    return counts


def test_a_trained_head_is_accepted_as_often_as_the_oracle(trained, trained_artifact, always, monkeypatch):
    oracle = trained[0]
    llm = LLM(trained_artifact, backend="cpu", speculative_config=MTP, **LIMITS)
    ours, guesses, every = accepted_by_round(llm, monkeypatch), record_guesses(llm, monkeypatch), []
    for prompt in PROMPTS:
        whole, expected = prompt + greedy(oracle.model, prompt, 60), []
        settled = len(prompt) + 1
        while settled < 40:
            draft = oracle.draft(whole[:settled], 3).argmax(1).tolist()
            expected.append(next((at for at in range(3) if draft[at] != whole[settled + at]), 3))
            settled += 1 + expected[-1]
        ours.clear()
        assert tokens(llm.generate([prompt], exactly(60))) == [whole[len(prompt) :]]
        assert ours[: len(expected)] == expected
        every += expected
    assert set(every) >= {1, 2, 3} and sum(every) > len(every)
    assert worst_error(guesses[:30], oracle) < 2e-3


def test_the_narrow_output_matrix_costs_little_acceptance(trained, trained_artifact, always, tmp_path):
    def acceptance(artifact):
        llm = LLM(artifact, backend="cpu", speculative_config=MTP, **LIMITS)
        return tokens(llm.generate(PROMPTS, exactly(60))), llm.get_draft_counts().acceptance

    narrow = soar.compile(trained[1], tmp_path / "narrow", target=FEW)
    (reply, share), (exact_reply, exact_share) = acceptance(narrow), acceptance(trained_artifact)
    assert reply == exact_reply and share > 0.9 * exact_share
    assert Artifact(narrow).mtp_head().tensors()["draft.lm_head.weight"].nbytes == 101 * 64 // 2


@pytest.mark.parametrize("pages", [32, 3], ids=["roomy", "pressed"])
def test_seeded_tokens_are_those_of_plain_decoding(trained_artifact, pages, always):
    params = SamplingParams(n=2, seed=5, max_tokens=70, temperature=0.9, top_p=0.95, presence_penalty=0.2, logprobs=1)
    limits = LIMITS | {"kv_cache_tokens": pages * PAGE_TOKENS}
    llm, plain = (LLM(trained_artifact, backend="cpu", speculative_config=each, **limits) for each in (MTP, None))
    assert tokens(llm.generate(PROMPTS, params)) == tokens(plain.generate(PROMPTS, params))
    assert 0.2 < llm.get_draft_counts().acceptance < 1 and is_idle(llm)
    assert bool(llm.engine.scheduler.preemptions) == (pages == 3)


@pytest.mark.parametrize("name", QUICK)
def test_the_head_stores_neither_the_embedding_nor_the_output_matrix_again(name, built):
    names = Artifact(built(name)[2]).mtp_head().tensors()
    assert names and all(".layers.2." in name for name in names)
    assert re.search(r"MTP head +[\d.]+ kB of weights", as_text(Artifact(built(name)[2])))


def test_start_up_says_that_a_head_is_not_in_use(built, tiny, caplog):
    def lines(artifact, config):
        caplog.clear()
        with caplog.at_level(logging.INFO, "soar"):
            llm = LLM(artifact, backend="cpu", speculative_config=config, **LIMITS)
        assert (llm.engine.backend.drafter is not None) == (config is MTP)
        return [line for line in caplog.messages if "MTP" in line]

    artifact = built("qwen3_5")[2]
    (line,) = lines(artifact, None)
    assert "not in use" in line and '{"method": "mtp"' in line and lines(artifact, {"method": "ngram"}) == [line]
    assert not lines(artifact, MTP) and not lines(tiny("llama").artifact, None)


def test_a_model_with_no_head_is_refused(tiny):
    with pytest.raises(SoarError, match=r"has none, or an earlier release compiled it\. Use the method ngram"):
        LLM(tiny("llama").artifact, backend="cpu", speculative_config=MTP)


@pytest.mark.parametrize("reason", ["The checkpoint lacks", "too large for float16"])
def test_a_head_that_cannot_be_compiled_leaves_the_model_whole(reason, built, tmp_path, caplog):
    oracle, folder, _ = built("qwen3_5")
    oracle.model.save_pretrained(tmp_path / "model")
    tensors = load_file(folder / FILE)
    tensors["mtp.fc.weight"][0, 0] = 1e6
    if "lacks" in reason:
        del tensors["mtp.norm.weight"]
    save_file(tensors, tmp_path / "model" / FILE)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=FEW, dtype="float16")
    assert re.search(f"MTP head is left out: .*{reason}", caplog.text) and not (artifact / "mtp").exists()
    rebuilt = soar.compile(artifact, tmp_path / "rebuilt", target=FEW)
    assert tokens(LLM(rebuilt, backend="cpu", **LIMITS).generate([[3]], exactly(4))) == [greedy(oracle.model, [3], 4)]
    with pytest.raises(SoarError, match=f"Cannot draft with an MTP head of this model: .*{reason}"):
        LLM(rebuilt, backend="cpu", speculative_config=MTP)


def test_a_head_in_another_layout_is_named_as_such(built, tmp_path):
    built("qwen3_5")[0].model.save_pretrained(tmp_path / "model")
    file = tmp_path / "model" / FILE
    save_file(load_file(file) | {"mtp.layers.0.eh_proj.weight": torch.zeros(2)}, file)
    with pytest.raises(SoarError, match="in a layout that SOAR does not know"):
        LLM(soar.compile(file.parent, tmp_path / "artifact", target=FEW), backend="cpu", speculative_config=MTP)


def test_a_damaged_head_is_found_when_it_is_used(built, tmp_path):
    artifact = soar.compile(built("qwen3_5")[2], tmp_path / "rebuilt", target=FEW)
    file = artifact / "mtp" / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(SoarError, match=r"is damaged: mtp/weights\.safetensors has checksum"):
        LLM(artifact, backend="cpu", speculative_config=MTP, **LIMITS)
    with pytest.raises(SoarError, match="is damaged"):
        soar.compile(artifact, artifact, target=FEW)


@pytest.mark.parametrize("random_weights", [False, True])
def test_a_rebuild_keeps_the_head(built, random_weights, tmp_path, always, monkeypatch):
    oracle, _, artifact = built("qwen3_5")
    rebuilt = soar.compile(artifact, tmp_path / "rebuilt", target=FEW, random_weights=random_weights)
    llm = LLM(rebuilt, backend="cpu", speculative_config=MTP, **LIMITS)
    guesses = record_guesses(llm, monkeypatch)
    llm.generate([[3, 4]], exactly(6))
    assert (worst_error(guesses, oracle) < 2e-3) != random_weights
    assert Artifact(rebuilt).mtp_head().weight_bytes() == Artifact(artifact).mtp_head().weight_bytes()


@slow
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "bfloat16"}, 0.3),
        ({"dtype": "bfloat16", "weight_format": "exact12"}, 0.3),
        ({"dtype": "float16", "weight_format": "fp8", "kv_cache_dtype": "fp8"}, 1.5),
        ({"deterministic": True}, 2e-3),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_head_with_other_options(trained, options, limit, backend, tmp_path, always, monkeypatch):
    artifact = soar.compile(trained[1], tmp_path / "artifact", target=FEW, **EXACT, **options)
    llm = LLM(artifact, backend=backend, speculative_config=MTP, **LIMITS)
    guesses = record_guesses(llm, monkeypatch)
    llm.generate(PROMPTS[:2], exactly(12))
    assert worst_error(guesses, trained[0]) < limit and llm.get_draft_counts().acceptance > 0.3


@slow
def test_a_head_is_refused_where_no_layer_keeps_its_pages(tmp_path):
    oracle = WithHead.random(tiny_config("mistral", **MORE_FAMILIES["mistral"]))
    artifact = soar.compile(oracle.save(tmp_path / "model", "mtp"), tmp_path / "artifact", target=FEW)
    with pytest.raises(SoarError, match="every layer of the model has a sliding window"):
        LLM(artifact, backend="cpu", speculative_config=MTP)


@slow
def test_a_head_is_left_out_where_the_config_does_not_say_if_it_has_a_window(tmp_path):
    expert_config("gpt_oss", num_nextn_predict_layers=1).save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=FEW, random_weights=True)
    assert "no mtp_layer_types" in Artifact(artifact).mtp_head()


@slow
def test_a_split_model_leaves_its_head_out(trained, tmp_path):
    artifact = soar.compile(trained[1], tmp_path / "artifact", target=FEW, tensor_parallel_size=2)
    with pytest.raises(SoarError, match="does not combine with a tensor_parallel_size above 1"):
        LLM(artifact, backend="cpu", speculative_config=MTP)


@slow
@pytest.mark.parametrize("experts", ["stacked", "apart", "fp8"])
def test_a_head_as_published_beside_a_vision_tower(experts, tmp_path, always, monkeypatch):
    """Published checkpoints have a head's experts in each of these forms, whichever the model's own have."""
    text = hybrid_config("qwen3_5_moe_text", moe_intermediate_size=64, shared_expert_intermediate_size=64).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    oracle = WithHead.random(AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision))
    folder = oracle.save(tmp_path / "model", "mtp")
    tensors = {key: each for key, each in load_file(folder / FILE).items() if not re.match(r"mtp.*\.experts\.", key)}
    own, prefix = oracle.head.layers[0].mtp_block.mlp.experts, "mtp.layers.0.mlp.experts"
    if experts == "stacked":
        tensors |= {f"{prefix}.{name}": each.data for name, each in own.named_parameters()}
    parts = dict(zip(("gate", "up", "down"), (*own.gate_up_proj.data.chunk(2, 1), own.down_proj.data), strict=True))
    for name, stack in parts.items() if experts != "stacked" else ():
        for number, matrix in enumerate(stack):
            key = f"{prefix}.{number}.{name}_proj.weight"
            tensors[key] = matrix.clone()
            if experts == "fp8":
                tensors |= {key: (matrix * 64).to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((2, 2), 1 / 64)}
                matrix.copy_(tensors[key].float() / 64)
    save_file(tensors, folder / FILE)
    if experts == "fp8":
        edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    artifact = soar.compile(folder, tmp_path / "artifact", target=FEW, fp8_activations=False, **EXACT)
    llm = LLM(artifact, backend="cpu", speculative_config=MTP, **LIMITS)
    guesses = record_guesses(llm, monkeypatch)
    llm.generate(random_prompts([9]), exactly(6))
    assert worst_error(guesses, oracle) < 2e-3
    nodes = Artifact(artifact).mtp_head().graph().nodes()
    assert {node.attrs["format"] for node in nodes if node.op == "dequantise"} == (
        {"fp8"} if experts == "fp8" else set()
    )


@slow
@pytest.mark.parametrize("name", QUICK)
def test_the_tools_take_a_model_with_a_head(name, built, tmp_path):
    def output(command, *flags):
        return subprocess.check_output([sys.executable, "-m", "soar", command, built(name)[1], *flags], text=True)

    assert "Nothing departs" in output("verify", "--tokens", "70")
    assert "It fits" in output("explain", "--card", "h100")
    output("compile", "-o", tmp_path / "out", "--target", "cpu", "--dump", tmp_path / "dump")
    assert (tmp_path / "dump" / "report.html").is_file()
