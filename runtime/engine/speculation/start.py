"""Checks a draft model against its target, shares the memory between them, and starts the proposer."""

from dataclasses import asdict, dataclass, replace

from soar.runtime.artifact.reader import Artifact, ModelInfo
from soar.runtime.backends import open_local_backend
from soar.runtime.backends.interface import Backend
from soar.runtime.cache.sizing import CacheSize
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.engine.speculation.draft_model import DraftModel
from soar.runtime.engine.speculation.ngram import NgramLookup
from soar.runtime.engine.speculation.pacing import CPU_ROWS, GPU_ROWS
from soar.runtime.engine.speculation.stepper import Proposer, SpeculativeStepper
from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.text.tokenizer import TOKENIZER_FILE, Tokenizer

DRAFT_RESERVE = 512 << 20  # the driver's memory for a second model's kernels and graphs


@dataclass(frozen=True)
class _BesideDraft(EngineOptions):
    """Sizes the target's cache so that the draft model then fits, with as many pages and state slots."""

    draft_bytes: int = 0
    draft_page_bytes: int = 0
    draft_slot_bytes: int = 0

    def cache_size(self, model: ModelInfo, share: int, free: int) -> CacheSize:
        own = self.cache_demand(model)
        page_bytes, slot_bytes = own.page_bytes + self.draft_page_bytes, own.slot_bytes + self.draft_slot_bytes
        both = replace(own, page_bytes=page_bytes, slot_bytes=slot_bytes)
        return both.fit(share - self.draft_bytes, free - self.draft_bytes)


@dataclass(frozen=True)
class _AfterTarget(EngineOptions):
    """Gives the draft model as many pages and slots as its target has, or what fits. With fewer, it guesses less."""

    target_pages: int = 0
    target_slots: int = 0

    def cache_size(self, model: ModelInfo, share: int, free: int) -> CacheSize:
        demand = replace(self.cache_demand(model), wanted_slots=self.target_slots, needs_context=False)
        pages, slots = demand.fit(free, free)
        return CacheSize(min(pages, self.target_pages), slots)


def leave_room_for_draft(
    options: EngineOptions, draft: Artifact, target: Artifact, backend: str, gpu_target: str
) -> EngineOptions:
    """Returns the options with which the target's backend opens."""
    model, fixed = draft.model, 0
    if backend == "cuda" and gpu_target in draft.targets:  # a host's pool is a small part of memory
        fixed = model.parameters * ITEM_BYTES[model.dtype] + sum(draft.plan(gpu_target).buffers.values())
        fixed += 4 * _draft_options(options, draft, target).layout(model).words + DRAFT_RESERVE
    demand = _draft_options(options, draft, target).cache_demand(model.in_float32() if backend == "cpu" else model)
    return _BesideDraft(
        **asdict(options), draft_bytes=fixed, draft_page_bytes=demand.page_bytes, draft_slot_bytes=demand.slot_bytes
    )


def start_speculation(
    config: SpeculativeConfig,
    draft: Artifact | None,
    target: Artifact,
    backend: Backend,
    backend_name: str,
    options: EngineOptions,
    phases: Phases,
) -> SpeculativeStepper:
    """Starts the proposer, once the target's backend is open."""
    proposer: Proposer = NgramLookup(config.ngrams)
    if draft:
        given = asdict(_draft_options(options, draft, target))
        options = _AfterTarget(**given, target_pages=backend.pages, target_slots=backend.state_slots)
        cost = draft.model.parameters / target.model.parameters
        proposer = DraftModel(open_local_backend(backend_name, draft, options, phases), cost)
    doubling_rows = CPU_ROWS if backend_name == "cpu" else GPU_ROWS
    max_rows = min(backend.head_rows, backend.layout.max_tokens)
    return SpeculativeStepper(proposer, config.most_tokens, doubling_rows, max_rows)


def _draft_options(options: EngineOptions, draft: Artifact, target: Artifact) -> EngineOptions:
    length = min(options.max_model_len or target.model.max_length, draft.model.max_length)
    return replace(options, max_model_len=length, kv_cache_tokens=None, num_state_slots=None)


def check_draft(draft: Artifact, target: Artifact) -> None:
    """Refuses a draft model that is damaged, or that cannot serve this target."""
    if max(draft.model.ranks, target.model.ranks) > 1:
        raise SoarError("A draft model does not combine with a tensor_parallel_size above 1. Use the method ngram.")
    draft.check_all_but_weights()
    remedy = "Use a draft model with the same tokenizer and the same vocab_size, or the method ngram."
    if draft.model.vocab_size != target.model.vocab_size:
        sizes = f"{draft.model.vocab_size} tokens, and the model's has {target.model.vocab_size}"
        raise SoarError(f"The draft model's vocabulary has {sizes}. {remedy}")
    if draft.files.get(TOKENIZER_FILE) != target.files.get(TOKENIZER_FILE):
        ours, theirs = Tokenizer.load(target.path), Tokenizer.load(draft.path)
        if ours and theirs and ours.backend.get_vocab(False) != theirs.backend.get_vocab(False):
            raise SoarError(f"The draft model's tokenizer numbers its tokens differently from the model's. {remedy}")
