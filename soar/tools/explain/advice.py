"""Says what memory a load needs, how fast a card could serve it, and which settings make it fit."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import mode

from rich.filesize import decimal

from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.sizing import CacheSize
from soar.runtime.cache.spec import PAGE_TOKENS, layers_in
from soar.runtime.graph.dtypes import FP8
from soar.targets import TARGETS
from soar.tools.explain.cards import CARDS, Card
from soar.tools.explain.sizing import SHARES, ServingLoad, Settings, Sizing

BATCHES = 1, 8, 32, 128
LIMIT_NOTE = (
    "  Real steps are slower: no card reaches its published bandwidth, and with many sequences arithmetic binds first."
)


def memory_lines(sizing: Sizing, load: ServingLoad) -> Iterator[str]:
    parts, notes = sizing.fixed(load), {}
    if sizing.model.caches:
        parts["KV cache"] = sizing.pages_needed(load) * sizing.pool.page_bytes
        notes["KV cache"] = _token_cost(sizing.pool)
    if slots := sizing.slots_needed(load):
        parts["state slots"] = slots * sizing.slot_bytes
        notes["state slots"] = f"{_size(sizing.slot_bytes)} each, at any context"
        if snapshots := slots - load.sequences:
            notes["state slots"] += f", with {snapshots:,} more for prefix caching"
    if layers := len(layers_in(sizing.model.caches, FP8)):
        notes["KV cache"] += f", with {layers} of {len(sizing.model.caches)} layers in FP8"
    yield f"Memory for {load}"
    for name, nbytes in (parts | {"total": sum(parts.values())}).items():
        yield f"  {name:16}{_size(nbytes):>10}  {notes.get(name, '')}".rstrip()


def _token_cost(pool: PoolLayout) -> str:
    text = f"{_size(pool.page_bytes // PAGE_TOKENS)} a token"
    if windows := [table.window for table in pool.tables if table.window]:
        kept = (len(pool.tables) - len(windows)) * pool.block_bytes // PAGE_TOKENS
        text += f", or {_size(kept) if kept else 'nothing'} beyond the window of {max(windows):,}"
    return text


def expert_lines(sizing: Sizing, card: Card, load: ServingLoad) -> Iterator[str]:
    """Says how a step's reading grows with its batch, as its tokens touch more of the experts."""
    routing = mode(sizing.stacks.values())
    yield f"Experts: each token picks {routing.picks} of {routing.experts}. If they are picked evenly, a step reads:"
    cache = "KV, state" if sizing.slot_bytes else "KV"
    yield f"  {'sequences':>9}{'experts':>10}{'weights':>12}{cache:>12}{f'limit on {card.name}':>24}"
    for each in (load._replace(sequences=count) for count in sorted({*BATCHES, load.sequences})):
        touched = routing.experts * routing.share(each.sequences)
        weights, kv = _size(sizing.weights_read(each.sequences)), _size(sizing.kv_read(each) + sizing.state_moved(each))
        limit = f"{1e3 * each.sequences / sizing.token_limit(card, each):.3g} ms a step"
        yield f"  {each.sequences:9,}{touched:10.1f}{weights:>12}{kv:>12}{limit:>24}"


def card_table(sizing: Sizing, load: ServingLoad) -> Iterator[str]:
    yield f"Bandwidth limit for {load}, by NVIDIA's published figures"
    yield _reads(sizing, load)
    yield f"  {'card':12}{'GB':>5}{'GB/s':>8}{'tokens/s':>11}{'sequences that fit':>21}"
    for card in CARDS.values():
        if sizing.has_fp8_cache and not TARGETS[card.target].fp8:
            continue
        most = sizing.most_sequences(card, load.context)
        limit = f"{sizing.token_limit(card, load):,.0f}" if most >= load.sequences else "-"
        yield f"  {card.name:12}{card.gigabytes:5g}{card.bandwidth:8,g}{limit:>11}{most:21,}"
    yield LIMIT_NOTE
    yield "  For the settings to use, add --card NAME, with --context and --concurrency."


def card_lines(sizing: Sizing, card: Card, load: ServingLoad, command: Sequence[str]) -> Iterator[str]:
    """Says whether the load fits the card, and how to serve it. `command` serves the model with default settings."""
    yield f"On {card.name}: {card.gigabytes:g} GB and {card.bandwidth:,g} GB/s ({card.source})"
    settings = sizing.settings_for(card, load)
    if settings is None:
        yield from _remedies(sizing, card, load, command)
        return
    yield f"  It fits. {' '.join(_room(sizing, sizing.cache_size(card, load, settings), load))}"
    yield f"    {_serving(command, load, settings)}"
    yield _reads(sizing, load)
    limit = sizing.token_limit(card, load)
    each = f" in all, {limit / load.sequences:,.0f} for each sequence" if load.sequences > 1 else ""
    yield f"  Bandwidth limit: {limit:,.0f} tokens a second{each}."
    yield LIMIT_NOTE


def _room(sizing: Sizing, size: CacheSize, load: ServingLoad) -> Iterator[str]:
    if sizing.model.caches:
        pool, needed = size.pages * PAGE_TOKENS, sizing.pages_needed(load) * PAGE_TOKENS
        yield f"The KV pool holds {pool:,} tokens, and this load needs {needed:,}."
    if size.slots:
        yield f"Of {size.slots:,} state slots, {size.slots - load.sequences:,} are left for snapshots."


def _remedies(sizing: Sizing, card: Card, load: ServingLoad, command: Sequence[str]) -> Iterator[str]:
    yield f"  It does not fit, even with --gpu-memory-utilization {SHARES[-1]}."
    fewer = ServingLoad(sizing.most_sequences(card, load.context), load.context)
    shorter = ServingLoad(load.sequences, sizing.longest_context(card, load.sequences))
    others = [other for other in (fewer, shorter) if all(other)]  # neither number is 0
    if not others and (alone := ServingLoad(1, sizing.longest_context(card, 1))).context:
        others = [alone]
    for other in others:
        yield f"  There is room for {other}, with a limit of {sizing.token_limit(card, other):,.0f} tokens a second:"
        yield f"    {_serving(command, other, sizing.settings_for(card, other) or Settings())}"
    if not others:
        cache = "a state slot" if sizing.slot_bytes else "a KV pool"
        yield f"  The weights and the workspace leave no room for {cache}. Use a larger card, or several with -tp."
    if fewer.sequences and sizing.model.caches:
        yield "  If most requests are shorter, you can allow more sequences: they wait whenever the pool is full."
    if sizing.model.dtype == "float32":
        yield "  Compiling with --dtype bfloat16 halves the weights and the KV cache."


def _serving(command: Sequence[str], load: ServingLoad, settings: Settings) -> str:
    flags = ["--max-model-len", str(load.context), "--max-num-seqs", str(load.sequences)]
    if settings.share > SHARES[0]:
        flags += ["--gpu-memory-utilization", str(settings.share)]
    if settings.slots:
        flags += ["--num-state-slots", str(settings.slots)]
    return shlex.join([*command, *flags])


def _reads(sizing: Sizing, load: ServingLoad) -> str:
    text = f"  At that context, a decode step reads {_size(sizing.weights_read(load.sequences))} of weights"
    if sizing.model.caches:
        text += f" and {_size(sizing.kv_read(load))} of KV"
    if sizing.slot_bytes:
        text += f", and moves {_size(sizing.state_moved(load))} of state"
    return f"{text}."


def _size(nbytes: int) -> str:
    return decimal(nbytes, precision=2 if nbytes >= 10**9 else 1)
