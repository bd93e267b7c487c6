"""A folder's tokenizer.json decides how text is split and joined, and its other files add tokens."""

import io
import json
import sys

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import GPT2Tokenizer, TokenizersBackend

from soar.models.tokenizer import CONVERTER_PATTERN
from soar.runtime.errors import SoarError
from soar.runtime.text.tokenizer import Tokenizer
from tests.support.folders import edit_json
from tests.support.tokenizers import CORPUS, TEXTS, byte_level, export, save_folder, sentencepiece

SIZE = byte_level().get_vocab_size()


def digits_apart():
    backend = byte_level()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.normalizer = normalizers.Lowercase()
    return backend


def prepending():
    """Gives the layout of Llama 2's file, in which a space follows every special token."""
    backend = sentencepiece()
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


def load(path):
    return Tokenizer.load(export(path))


def write(path, **files):
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))


def assert_same_text(ours, theirs, texts=(*TEXTS, "Hello\n\n1. World 2024")):
    for text in texts:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special).ids
            assert ours.encode(text, special) == ids
            assert ours.decode(ids, special) == theirs.decode(ids, special)


@pytest.mark.parametrize("build", [digits_apart, sentencepiece, prepending])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False, "add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": False},
        {"tokenizer_class": "GPTNeoXTokenizer", "add_eos_token": False},
        {"tokenizer_class": "BioGptTokenizer"},
        {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["code.OwnTokenizer", None]}},
    ],
    ids=lambda settings: settings["tokenizer_class"],
)
def test_no_class_changes_the_pipeline(tmp_path, build, settings):
    ours = load(save_folder(tmp_path, shipped := build(), **settings))
    assert_same_text(ours, shipped)
    assert ours.vocab_size == shipped.get_vocab_size()


def test_a_special_token_is_found_though_its_file_has_it_normalised(tmp_path):
    backend = prepending()
    backend.add_special_tokens([tokenizers.AddedToken("</s>", normalized=True, special=True)])
    assert backend.encode("the</s>").ids[-1] != 2
    ours = load(save_folder(tmp_path, backend))
    assert ours.encode("the</s>") == [*ours.encode("the"), 2] and ours.decode([2, 2]) == ""


def test_settings_for_training_are_dropped(tmp_path):
    shipped = sentencepiece()
    shipped.model.dropout = 0.9
    ends = [("<s>", 1), ("</s>", 2)]
    shipped.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    assert_same_text(load(save_folder(tmp_path, shipped, add_eos_token=False)), sentencepiece())


def test_roles_that_a_folder_leaves_to_its_class(tmp_path):
    shipped = byte_level()
    shipped.add_special_tokens(["<|endoftext|>"])
    (save_folder(tmp_path, shipped, {"model_type": "gpt2"}) / "tokenizer_config.json").unlink()
    ours = load(tmp_path)
    assert (ours.bos_token_id, ours.eos_token_id) == (SIZE, SIZE)


TOOL = {"content": "<tool>", "lstrip": True, "normalized": False}


@pytest.mark.parametrize("index", [SIZE, 400])
@pytest.mark.parametrize("place", ["tokenizer_config", "added_tokens", "tokenizer", "no tokenizer.json"])
def test_added_tokens_keep_their_ids_and_flags(tmp_path, place, index):
    save_folder(tmp_path, byte_level(), tokenizer_class="GPT2Tokenizer", unk_token="<unk>")
    if place == "added_tokens":
        special = {"additional_special_tokens": [TOOL]}
        write(tmp_path, added_tokens={"<plain>": index + 2, "<tool>": index}, special_tokens_map=special)
    else:
        tokens = {index + 2: {"content": "<plain>", "special": False}, index: TOOL | {"special": True}}
        if place == "tokenizer":
            listed = json.loads(byte_level().to_str())["added_tokens"] + [t | {"id": i} for i, t in tokens.items()]
            edit_json(tmp_path / "tokenizer.json", added_tokens=listed)
        else:
            edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=tokens)
    if place == "no tokenizer.json":
        (tmp_path / "tokenizer.json").unlink()
        byte_level().model.save(str(tmp_path))
    ours, hello = load(tmp_path), byte_level().encode("hello").ids
    assert ours.encode("hello <tool><plain>") == [*hello, index, index + 2]
    assert ours.decode([*hello, index, index + 1, index + 2]) == "hello<plain>"


def test_older_files_count_beside_the_newer_one(tmp_path):
    save_folder(tmp_path, byte_level())
    write(tmp_path, tokenizer_config={"added_tokens_decoder": {SIZE: {"content": "<new>"}}, "bos_token": "<s>"})
    write(tmp_path, added_tokens={"<old>": SIZE, "<end>": SIZE + 1})
    write(tmp_path, special_tokens_map={"bos_token": "<unk>", "eos_token": {"content": "<end>", "rstrip": True}})
    ours = load(tmp_path)
    assert (ours.encode("<new><end> "), ours.bos_token_id, ours.eos_token_id) == ([SIZE, SIZE + 1], 1, SIZE + 1)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({2: {"content": "<end>"}}, "'<end>' the id 2, and tokenizer.json"),
        ({SIZE: {"content": "</s>"}}, f"'</s>' the id {SIZE}, and tokenizer.json"),
        ({50: {"content": "<end>"}}, "'<end>' the id 50, and the vocabulary"),
        ({10**9: {"content": "<end>"}}, "tokenizer_config.json has a bad added token"),
        ({SIZE: "<end>"}, "tokenizer_config.json has a bad added token"),
    ],
)
def test_ids_that_cannot_be_kept_are_refused(tmp_path, tokens, message):
    with pytest.raises(SoarError, match=message):
        export(save_folder(tmp_path, byte_level(), added_tokens_decoder=tokens))


def split_by(pattern, specials):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=specials, show_progress=False)
    backend.train_from_iterator(["'The' eBay 2024"], trainer)
    return backend


@pytest.mark.parametrize(
    ("model_type", "pattern", "specials", "is_wrong"),
    [
        ("mistral", CONVERTER_PATTERN, ["<unk>", "<s>", "</s>"], True),
        ("llama", CONVERTER_PATTERN, ["<unk>", "<s>", "</s>"], False),
        ("mistral", CONVERTER_PATTERN, [], False),
        ("mistral", r" ?\S+", ["<unk>", "<s>", "</s>"], False),
    ],
    ids=["tekken", "another family", "another vocabulary", "another pattern"],
)
def test_only_tekkens_wrong_pattern_is_corrected(tmp_path, model_type, pattern, specials, is_wrong):
    config, text = {"model_type": model_type, "transformers_version": "4.50.0"}, "'The' eBay 2024"
    ours = load(save_folder(tmp_path, shipped := split_by(pattern, specials), config))
    assert (ours.encode(text) != shipped.encode(text).ids) == is_wrong
    if is_wrong:
        theirs = TokenizersBackend._patch_mistral_regex(shipped, tmp_path, is_local=True, fix_mistral_regex=True)
        assert json.loads(ours.backend.to_str())["pre_tokenizer"] == json.loads(theirs.to_str())["pre_tokenizer"]


@pytest.mark.parametrize("model_type", ["gpt2", "granite"])
def test_a_vocabulary_with_merges(tmp_path, model_type):
    byte_level().model.save(str(save_folder(tmp_path, config={"model_type": model_type})))
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>"})
    assert_same_text(load(tmp_path), GPT2Tokenizer.from_pretrained(tmp_path).backend_tokenizer)
    (tmp_path / "merges.txt").unlink()
    (tmp_path / "out").rename(tmp_path / "whole")
    with pytest.raises(SoarError, match=r"merges\.txt cannot be read"):
        export(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("add_dummy_prefix", [True, False])
def test_a_sentencepiece_model_alone(tmp_path, model_type, add_dummy_prefix):
    library, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "add_dummy_prefix": add_dummy_prefix}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    library.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    (save_folder(tmp_path, config={"model_type": model_type}) / "tokenizer.model").write_bytes(model.getvalue())
    write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    ours, theirs = load(tmp_path), library.SentencePieceProcessor(model_proto=model.getvalue())
    for text in (text for text in TEXTS if "<s>" not in text):
        assert ours.encode(text) == (ids := theirs.encode(text, add_bos=True))
        assert ours.decode(ids) == theirs.decode(ids)


def test_a_sentencepiece_model_without_its_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (save_folder(tmp_path) / "tokenizer.model").write_bytes(b"\n")
    with pytest.raises(SoarError, match="pip install sentencepiece"):
        export(tmp_path)
