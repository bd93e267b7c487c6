"""Checks a draft model against its target, shares the memory between them, and starts the proposer."""

from dataclasses import asdict, dataclass, replace

from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import Backend, choose_backend, open_backend
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.engine.speculation.draft_model import DraftModel
from soar.runtime.engine.speculation.ngram import NgramLookup
from soar.runtime.engine.speculation.pacing import CPU_ROWS, GPU_ROWS
from soar.runtime.engine.speculation.speculator import Proposer, Speculator
from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.text.tokenizer import TOKENIZER_FILE, Tokenizer

DRAFT_RESERVE = 512 << 20  # the driver's memory for a second model's kernels and graphs


@dataclass(frozen=True)
class _BesideDraft(EngineOptions):
    """Sizes the target's pool so that the draft model then fits, with as many pages."""

    draft_bytes: int = 0
    draft_page_bytes: int = 0

    def pool_pages(self, page_bytes: int, share: int, free: int) -> int:
        return super().pool_pages(page_bytes + self.draft_page_bytes, share - self.draft_bytes, free - self.draft_bytes)


@dataclass(frozen=True)
class _AfterTarget(EngineOptions):
    """Gives the draft model as many pages as its target has, or what fits. With fewer, it only guesses less."""

    target_pages: int = 0

    def pool_pages(self, page_bytes: int, share: int, free: int) -> int:
        return super().pool_pages(page_bytes, self.target_pages * page_bytes, free)


class Launch:
    """The target's backend opens with `target_options`, and then `start` takes the rest."""

    def __init__(self, config: SpeculativeConfig, target: Artifact, draft: Artifact | None, backend: str) -> None:
        self._config, self._target, self._draft = config, target, draft
        self._backend, self._card = choose_backend(backend, target.targets)
        if draft and max(draft.model.ranks, target.model.ranks) > 1:
            raise SoarError("A draft model does not combine with a tensor_parallel_size above 1. Use the method ngram.")
        if draft:
            draft.check_all_but_weights()
            _check_vocabulary(draft, target)

    def target_options(self, options: EngineOptions) -> EngineOptions:
        if self._draft is None:
            return options
        model, fixed = self._draft.model, 0
        if self._backend == "cuda" and self._card in self._draft.targets:  # a host's pool is a small part of memory
            fixed = model.parameters * ITEM_BYTES[model.dtype] + sum(self._draft.plan(self._card).buffers.values())
            fixed += 4 * self._draft_options(options).layout(model).words + DRAFT_RESERVE
        page = sum(model.page_bytes("float32" if self._backend == "cpu" else None))
        return _BesideDraft(**asdict(options), draft_bytes=fixed, draft_page_bytes=page)

    def start(self, target: Backend, options: EngineOptions, phases: Phases) -> Speculator:
        proposer: Proposer = NgramLookup(self._config.ngrams)
        if self._draft:
            options = _AfterTarget(**asdict(self._draft_options(options)), target_pages=target.pages)
            cost = self._draft.model.parameters / self._target.model.parameters
            proposer = DraftModel(open_backend(self._backend, self._draft, options, phases), cost)
        doubling_rows = CPU_ROWS if self._backend == "cpu" else GPU_ROWS
        max_rows = min(target.head_rows, target.layout.max_tokens)
        return Speculator(proposer, self._config.most_tokens, doubling_rows, max_rows)

    def _draft_options(self, options: EngineOptions) -> EngineOptions:
        assert self._draft
        length = min(options.max_model_len or self._target.model.max_length, self._draft.model.max_length)
        return replace(options, max_model_len=length, kv_cache_tokens=None)


def _check_vocabulary(draft: Artifact, target: Artifact) -> None:
    remedy = "Use a draft model with the same tokenizer and the same vocab_size, or the method ngram."
    if draft.model.vocab_size != target.model.vocab_size:
        sizes = f"{draft.model.vocab_size} tokens, and the model's has {target.model.vocab_size}"
        raise SoarError(f"The draft model's vocabulary has {sizes}. {remedy}")
    if draft.files.get(TOKENIZER_FILE) != target.files.get(TOKENIZER_FILE):
        ours, theirs = Tokenizer.load(target.path), Tokenizer.load(draft.path)
        if ours and theirs and ours.backend.get_vocab(False) != theirs.backend.get_vocab(False):
            raise SoarError(f"The draft model's tokenizer numbers its tokens differently from the model's. {remedy}")
