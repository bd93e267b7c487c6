"""Each value of generation_config.json is read as it is meant, or refused at compile time with its file and key."""

import json

import pytest
import torch
from transformers import GenerationConfig

import soar
from soar import SoarError
from soar.models.text import export_tokenizer
from tests.support.families import greedy
from tests.support.folders import copy_with_tokenizer
from tests.support.tokenizers import byte_level, save_folder


def defaults(path, generation, config=None):
    save_folder(path, byte_level(), config)
    if generation is not None:
        (path / "generation_config.json").write_text(json.dumps(generation))
    (out := path / "out").mkdir()
    export_tokenizer(path, 512, out)
    return json.loads((out / "generation.json").read_text())


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"top_k": 20.0, "temperature": "0.6"}, {"temperature": 0.6, "top_k": 20}),
        ({"max_new_tokens": "64", "top_k": -1, "top_p": None}, {"top_k": -1, "max_tokens": 64}),
        ({"do_sample": True, "temperature": 0.0}, {"temperature": 0}),
        ({"do_sample": "False", "temperature": 0.7, "typical_p": 0.5}, {"temperature": 0}),
        ({"do_sample": True, "top_p": 0}, {"temperature": 0}),
        ({"stop_strings": "\nUser:"}, {"stop": ["\nUser:"]}),
        ({"suppress_tokens": [5, "6", 9999]}, {"logit_bias": {"5": -100, "6": -100}}),
        ({"num_beams": 2, "min_length": 0, "bad_words_ids": None, "max_length": 20, "use_cache": False}, {}),
    ],
)
def test_sampling_defaults_are_read_as_meant(tmp_path, generation, expected):
    sampling = defaults(tmp_path, generation)["sampling"]
    assert sampling == expected
    soar.SamplingParams(**sampling)


@pytest.mark.parametrize(
    ("generation", "ends"),
    [
        ({"eos_token_id": [2, "77"]}, [2, 77]),
        ({"eos_token_id": 77.0}, [2, 77]),
        ({"eos_token_id": "[7, 77]"}, [2, 7, 77]),
        ({"eos_token_id": [None, -1]}, [2]),
    ],
)
def test_end_tokens_are_read_as_meant(tmp_path, generation, ends):
    assert defaults(tmp_path, generation) == {"eos_token_ids": ends, "sampling": {}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token_id", [2, "</s>"]),
        ("eos_token_id", [[2, 3]]),
        ("eos_token_id", True),
        ("eos_token_id", 2.5),
        ("temperature", -1),
        ("temperature", "0,6"),
        ("temperature", float("nan")),
        ("top_k", 2.5),
        ("top_p", 95),
        ("min_p", [0.1]),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
        ("do_sample", "maybe"),
        ("stop_strings", [1]),
        ("suppress_tokens", "all"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_its_file_and_key(tmp_path, key, value):
    with pytest.raises(SoarError, match=rf"generation_config\.json has a bad {key}\b"):
        defaults(tmp_path, {"do_sample": True, key: value})


@pytest.mark.parametrize(("generation", "expected"), [(None, {"temperature": 0.5}), ({}, {})])
def test_the_config_counts_only_without_a_generation_config(tmp_path, generation, expected):
    assert defaults(tmp_path, generation, {"do_sample": True, "temperature": 0.5})["sampling"] == expected


def test_a_model_that_could_never_end_a_reply_is_refused(tmp_path):
    save_folder(tmp_path, byte_level(), {"eos_token_id": 512}, eos_token=None)
    with pytest.raises(SoarError, match=r"end tokens \[512\].*eos_token_id in config\.json"):
        export_tokenizer(tmp_path, 512, tmp_path)


def test_a_default_request_gives_transformers_tokens(tiny, tmp_path):
    llama, prompt = tiny("llama"), [7, 9]
    folder = copy_with_tokenizer(llama.folder, tmp_path / "model")
    meant = {"do_sample": False, "max_new_tokens": 6, "suppress_tokens": greedy(llama.model, prompt, 1)}
    (folder / "generation_config.json").write_text(json.dumps(meant | {"max_new_tokens": 6.0, "top_k": "20"}))
    llm = soar.LLM(soar.compile(folder, tmp_path / "artifact", target="cpu"), backend="cpu", kv_cache_tokens=64)
    expected = llama.model.generate(torch.tensor([prompt]), GenerationConfig(**meant, eos_token_id=2))
    assert llm.generate([prompt], use_tqdm=False)[0].outputs[0].token_ids == expected[0, 2:].tolist()
