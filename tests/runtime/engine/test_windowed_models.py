"""Real models whose windows give pages back: against transformers, and what they need of the pool."""

import logging
from contextlib import closing
from dataclasses import replace

import pytest

import soar
from soar import LLM, SoarError
from soar.passes.assign_block_tables import _tables
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.allocation import Allocation
from soar.runtime.cache.layout import ONE_TABLE, PoolLayout, Table
from soar.runtime.cache.manager import CacheManager
from soar.runtime.cache.spec import PAGE_TOKENS, PagedKV, page_bytes
from soar.runtime.ranks import start
from soar.targets import TARGETS
from soar.tools.explain.command import explain
from tests.support.engines import NGRAM, exactly, fill_pool_with_nan, tokens
from tests.support.families import greedy, random_prompts
from tests.support.paths import ROOT
from tests.support.ranks import workers_as_threads
from tests.support.windows import among_nan, check_long_replies, windowed_model

WINDOW = 5
TIGHT = {"kv_cache_tokens": 5 * PAGE_TOKENS, "max_num_batched_tokens": 100, "max_num_seqs": 4}
TARGET = replace(TARGETS["cpu"], decode_buckets=(1, 4), mixed_buckets=(128,), split_context=36)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    root = tmp_path_factory.mktemp("windowed")
    model = windowed_model(root / "model", WINDOW)
    return model, soar.compile(root / "model", root / "artifact", target=TARGET)


@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_replies_longer_than_the_pool_are_those_of_transformers(method, windowed, always):
    model, artifact = windowed
    assert PoolLayout(Artifact(artifact).model.caches).tables == (Table(WINDOW, 2), Table(WINDOW, 2), Table())
    config = {"ngram": NGRAM, "draft_model": {"model": artifact}}.get(method)
    llm = LLM(artifact, backend="cpu", speculative_config=config, **TIGHT)
    fill_pool_with_nan(llm.engine.backend)
    check_long_replies(llm, model, 12)
    assert (llm.get_draft_counts().drafts > 0) == bool(method)


def test_a_conversation_resumes_at_its_last_token(windowed):
    model, artifact = windowed
    chat = LLM(artifact, backend="cpu", **TIGHT).conversation()
    for text in random_prompts([350, 30, 1]):
        known, prompt = len(chat.token_ids), chat.append(text).token_ids
        assert chat.generate(exactly(3)).token_ids == greedy(model, prompt, 3)
        assert chat.num_cached_tokens == max(known - 1, 0)


def test_no_kernel_follows_a_stale_entry(windowed):
    """The first page is given back from position 68 on, and a tile of keys is longer than a page."""
    model, artifact = windowed
    llm = LLM(artifact, backend="interpreter", enable_prefix_caching=False, **TIGHT)
    (sequence,) = among_nan(llm, prompts := random_prompts([68]), 4)
    assert sequence.tokens[68:] == greedy(model, prompts[0], 4)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [False, True])
def test_the_kernels_give_long_replies_too(resident, windowed):
    llm = LLM(windowed[1], backend="interpreter", resident=resident, **TIGHT)
    check_long_replies(llm, windowed[0], 10)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"deterministic": True}], ids=str)
def test_other_builds_give_long_replies_too(options, windowed, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)
    artifact = soar.compile(windowed[1].with_name("model"), tmp_path / "artifact", target="cpu", **options)
    with closing(LLM(artifact, backend="cpu", **TIGHT)) as llm:
        check_long_replies(llm, windowed[0], 8)


@pytest.mark.slow
def test_with_one_table_every_page_is_kept(windowed, tmp_path):
    """So it is in an artifact of format 1, whose kernels may read before the window's first page."""
    folder, (prompt,) = windowed[1].with_name("model"), random_prompts([140])
    artifact = soar.compile(folder, tmp_path / "artifact", target="cpu", disable_pass=["assign_block_tables"])
    llm = LLM(artifact, backend="cpu", **TIGHT)
    assert (llm.engine.backend.layout.tables, llm.engine.max_length) == (ONE_TABLE, TIGHT["kv_cache_tokens"])
    assert tokens(llm.generate([prompt], exactly(4))) == [greedy(windowed[0], prompt, 4)]


def test_the_log_and_the_error_count_windows(windowed, caplog):
    with caplog.at_level(logging.INFO, "soar"):
        LLM(windowed[1], backend="cpu", kv_cache_tokens=1024, max_model_len=512)
    assert "a KV pool of 1024 tokens, or with its sliding windows 4 x 512." in caplog.text  # 48 blocks, and 8 + 2 + 2
    with pytest.raises(SoarError, match="holds 320 tokens, or with its sliding windows one sequence of 704"):
        LLM(windowed[1], backend="cpu", max_model_len=705, **TIGHT)


def layers(count, window, heads=1, size=256, dtype="bfloat16"):
    return [PagedKV(heads, size, size, dtype, window)] * count


def assigned(specs):
    return [replace(specs[layer], table=table) for layer, table in sorted(_tables(specs).items())]


@pytest.mark.parametrize(
    ("specs", "tables", "padding"),
    [
        (layers(22, 512) + layers(4, None), 7, 0.08),
        (layers(52, 1024, 16, 128) + layers(10, None, 16, 128), 13, 0.05),
        (layers(25, 1024, 8) + layers(5, None, 2, 512), 28, 0.02),
        ((layers(1, 128, 8, 64) + layers(1, None, 8, 64)) * 12, 2, 0),
        (layers(30, 4096) + layers(2, 4096, dtype="float8_e4m3fn"), 1, 0),
        (layers(4, 64) + layers(7, 512, dtype="float8_e4m3fn") + layers(1, 512) + layers(2, None, 2), 7, 0.12),
    ],
    ids=["gemma-3-1b", "gemma-3-27b", "gemma-4-26b-a4b", "gpt-oss-20b", "one window", "mixed"],
)
def test_layers_of_any_sizes_fill_blocks_and_never_meet(specs, tables, padding):
    pool, pages = PoolLayout(specs := assigned(specs)), 3
    assert len(pool.tables) == tables and pool.page_bytes / page_bytes(specs) - 1 == pytest.approx(padding, abs=0.01)
    owners = {}  # of each 4 kB of the pool: its block, and the tables that have a layer there
    for spec, (offset, nbytes) in zip(specs, pool.extents(pages), strict=True):
        assert pool.tables[spec.table].window == spec.window and offset + nbytes <= pages * pool.page_bytes
        for block in range(pages * tables):
            first = block * pool.tables[spec.table].stride * spec.page_bytes
            assert first + spec.page_bytes <= nbytes
            for piece in range(offset + first, offset + first + spec.page_bytes, 4096):
                owner, users = owners.setdefault(piece, (block, set()))
                assert owner == block and spec.table not in users
                users.add(spec.table)


def test_the_pages_of_a_table_stay_equal_when_the_cpu_backend_widens_them():
    specs = assigned(layers(1, 64, 2, dtype="float8_e4m3fn") + layers(1, 64) + layers(2, None))
    sizes = {(spec.table, replace(spec, dtype="float32").page_bytes) for spec in specs}
    assert len(sizes) == len(PoolLayout(specs).tables)


def test_pages_that_fit_no_common_block_keep_one_table():
    assert "make the cache 483% larger" in _tables(layers(1, 64, heads=5) + layers(1, None, heads=7))


def test_gemma_3_1b_keeps_32_contexts_of_32k_in_under_5_gb():
    pool = PoolLayout(specs := assigned(layers(22, 512) + layers(4, None)))
    pages, context = pool.pages_needed(32, 32768), 32768
    assert (round(pages * pool.page_bytes / 1e9, 2), round(32 * 512 * page_bytes(specs) / 1e9)) == (4.75, 28)
    cache = CacheManager(pages, pool.tables, prefix_caching=False)
    for allocation in [Allocation([0] * context) for _ in range(32)]:
        computed = cache.admit(allocation, 0)
        while computed < context:
            cache.slide(allocation, computed)
            computed, before = cache.reserve(allocation, min(computed + 8192, context)), computed
            assert computed > before
        cache.slide(allocation, computed)


@pytest.mark.slow
def test_explain_gives_that_figure_for_the_published_config():
    text = explain(str(ROOT / "benchmarks/configs/gemma-3-1b"), context=32768, concurrency=32)
    assert "KV cache           4.75 GB  28.7 kB a token, or 4.1 kB beyond the window of 512" in text
