"""Finds and checks a model's drafter, shares the memory between the two, and starts the stepper."""

import logging
from dataclasses import asdict, dataclass, replace

from soar.runtime.artifact.reader import Artifact, ModelInfo
from soar.runtime.artifact.state import StateLayout
from soar.runtime.backends import open_drafter, plan_target
from soar.runtime.backends.interface import Backend
from soar.runtime.backends.model_runner import shared_workspace
from soar.runtime.backends.rounds import whole_table
from soar.runtime.cache.sizing import CacheSize
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.engine.speculation.costs import StepCosts, WeightReads
from soar.runtime.engine.speculation.draft_model import DraftModel
from soar.runtime.engine.speculation.lookup import Lookup
from soar.runtime.engine.speculation.pacing import CPU_ROWS, GPU_ROWS, Pacer
from soar.runtime.engine.speculation.stepper import SpeculativeStepper
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.text.tokenizer import TOKENIZER_FILE, Tokenizer

DRAFT_RESERVE = 512 << 20  # the driver's memory for a second model's kernels and graphs
MTP_EXAMPLE = '{"method": "mtp", "num_speculative_tokens": 3}'

logger = logging.getLogger("soar")


@dataclass(frozen=True)
class _BesideDraft(EngineOptions):
    """Sizes the target's cache so that the drafter then fits, with as many pages and state slots."""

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


@dataclass(frozen=True)
class _OnTargetsPages(EngineOptions):
    """Gives an MTP head a page for every entry that its target's block table may hold."""

    pages: int = 0

    def cache_size(self, model: ModelInfo, share: int, free: int) -> CacheSize:
        return CacheSize(self.pages, 0)


def find_drafter(
    config: SpeculativeConfig | None, draft: Artifact | None, target: Artifact, options: EngineOptions
) -> Artifact | None:
    """Returns the draft model or the MTP head that a config asks for, and refuses one that cannot serve."""
    head = target.mtp_head()
    if isinstance(head, Artifact) and whole_table(options.layout(target.model)) is None:
        head = "every layer of the model has a sliding window, and the head needs pages that stay"
    if config and config.method == "mtp":
        if not isinstance(head, Artifact):
            reason = head or "its checkpoint has none, or an earlier release compiled it"
            raise SoarError(f"Cannot draft with an MTP head of this model: {reason}. Use the method ngram.")
        return head
    if isinstance(head, Artifact):
        logger.info("The model's MTP head is not in use. To draft with it, set speculative_config to %s.", MTP_EXAMPLE)
    elif head:
        logger.info("The model's MTP head is not in use, and cannot be: %s.", head)
    if draft:
        _check_draft(draft, target)
    return draft


def leave_room_for_draft(options: EngineOptions, draft: Artifact, target: Artifact, backend: str) -> EngineOptions:
    """Returns the options with which the target's backend opens."""
    model, own_options, fixed = draft.model, _draft_options(options, draft, target), 0
    if backend == "cuda":  # a host's pool is a small part of memory
        plan, theirs = (each.plan(plan_target(backend, each)) for each in (draft, target))
        own = plan.buffers.keys() - shared_workspace(plan, theirs)
        fixed = draft.weight_bytes() + sum(plan.buffers[name] for name in own) + DRAFT_RESERVE
    demand = own_options.cache_demand(model.in_float32() if backend == "cpu" else model)
    page_bytes = demand.page_bytes * (_entries_a_page(options.layout(target.model)) if model.is_mtp_head else 1)
    return _BesideDraft(
        **asdict(options), draft_bytes=fixed, draft_page_bytes=page_bytes, draft_slot_bytes=demand.slot_bytes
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
    """Loads the drafter, if there is one, once the target's backend is open."""
    draft_model, max_rows = None, min(backend.head_rows, backend.layout.max_tokens)
    if draft:
        given = asdict(_draft_options(options, draft, target))
        options = _AfterTarget(**given, target_pages=backend.pages, target_slots=backend.state_slots)
        if draft.model.is_mtp_head:
            options = _OnTargetsPages(**given, pages=backend.pages * _entries_a_page(backend.layout))
        drafter = open_drafter(backend_name, backend, draft, options, phases)
        draft_model = None if drafter.is_mtp_head else DraftModel(drafter)
        max_rows = min(max_rows, drafter.head_rows)
    draft_reads = WeightReads.of(draft.graph()) if draft else WeightReads({})
    costs = StepCosts(WeightReads.of(target.graph()), draft_reads, CPU_ROWS if backend_name == "cpu" else GPU_ROWS)
    lookup = None if draft else Lookup(config.ngrams)
    return SpeculativeStepper(Pacer(config.most_tokens, costs), max_rows, lookup, draft_model)


def _entries_a_page(layout: StateLayout) -> int:
    """Returns how far each page of the pool extends the range of entries in the table that an MTP head uses."""
    return len(layout.tables) * layout.tables[whole_table(layout) or 0].stride


def _draft_options(options: EngineOptions, draft: Artifact, target: Artifact) -> EngineOptions:
    length = min(options.max_model_len or target.model.max_length, draft.model.max_length)
    return replace(options, max_model_len=length, kv_cache_tokens=None, num_state_slots=None)


def _check_draft(draft: Artifact, target: Artifact) -> None:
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
