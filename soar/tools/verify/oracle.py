"""What transformers computes, and how far rounding alone takes it from that."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from soar.models.checkpoint import INDEX_FILE, WEIGHTS_FILE, beyond_transformers, read_index
from soar.models.folder import ModelFolder
from soar.models.kinds import auto_class, skeleton
from soar.models.quantised.layout import QuantisedTensor, values_of
from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import STORED_DTYPES
from soar.tools.verify.routes import Picks, Routes, watching_picks

SCORED_ROWS = 128  # of each text, the last
FLOAT32_FLOOR = 1e-4
FLOAT32_FACTOR = 10.0  # the error allowed in float32, as a multiple of what the order of sums does to transformers
NARROW_FACTOR = 1.25  # and in 16 bits, as a multiple of transformers' own
STANDARD_ERRORS = 4.0  # allowed on top, since a few rows hold most of a real model's error
WORST_ROW_FACTOR = 3.0  # one row's error varies more than the mean of many


class Errors(NamedTuple):
    """The errors of rows of logits, each relative to its spread."""

    mean: float
    worst: float

    def within(self, limit: "Errors") -> bool:
        return self.mean <= limit.mean and self.worst <= limit.worst

    def describe(self, limit: "Errors") -> str:
        return f"{self.mean:.1e} (limit {limit.mean:.1e}), worst row {self.worst:.1e} (limit {limit.worst:.1e})"


class Oracle:
    """transformers' logits for some texts, in float32 and in the model's dtype."""

    def __init__(self, folder: ModelFolder, dtype: str, texts: list[list[int]]) -> None:
        self.texts = texts
        model = _load(folder, "float32", "eager")  # other kinds of attention may drop a soft cap
        with watching_picks(model) as picks:
            self.exact = self._logits(model)
        self.standard, self.standard_name = self.exact, "transformers"  # by which errors are measured
        ids = iter(each.ids for each in picks)
        self.routes: Routes = [list(islice(ids, len(picks) // len(texts))) for _ in texts]  # the standard's
        self.weights = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
        model.get_input_embeddings().register_forward_hook(_change_last_bits)
        with watching_picks(model, picks):
            shaken = self._logits(model)
        # transformers' logits in the dtype, and the same with the experts that it picks in float32
        self.own, narrow = (shaken, None) if dtype == "float32" else self._narrow_logits(folder, dtype, picks)
        if not (self.exact.isfinite().all() and self.own.isfinite().all()):
            raise SoarError(f"Transformers' own logits are not finite in {dtype}. Check the weights, or try bfloat16.")
        self.float32_limit = self._limit(shaken, FLOAT32_FACTOR)
        self.limit = self.float32_limit if narrow is None else self._limit(narrow, NARROW_FACTOR)

    def errors(self, logits: Tensor) -> Errors:
        rows = self._row_errors(logits)
        return Errors(rows.mean().item(), rows.max().item())

    def allow_rounding(self, logits: Tensor) -> None:
        """Widens the limit by the error of a graph that rounds its activations.

        That graph cannot be the standard: a last bit sends a value the other way, so no two runs round alike.
        """
        self.limit = Errors(*map(math.hypot, self.limit, self._limit(logits, NARROW_FACTOR)))

    def perplexity(self, logits: Tensor) -> float:
        """Returns the perplexity of the texts' own tokens."""
        following = torch.tensor([[*text, -1][place + 1] for text in self.texts for place in scored_positions(text)])
        return torch.nn.functional.cross_entropy(logits.double(), following, ignore_index=-1).exp().item()

    def compare(self, logits: Tensor) -> str:
        """Describes logits by their mean KL divergence from the exact ones, their greedy tokens and perplexity."""
        exact, other = self.exact.double().log_softmax(1), logits.double().log_softmax(1)
        divergence = (exact.exp() * (exact - other)).sum(1).mean().item()
        same = int((logits.argmax(1) == self.exact.argmax(1)).sum())
        agreement = f"greedy agreement {same} of {len(logits)}"
        return f"KL {divergence:.1e}, {agreement}, perplexity {self.perplexity(logits):.4g}"

    def _row_errors(self, logits: Tensor) -> Tensor:
        # Some models add a large number to a whole row, which no token depends on, and which would hide any error.
        spread = (self.exact - self.exact.mean(1, keepdim=True)).norm(dim=1)
        return (logits - self.standard).norm(dim=1) / spread.clamp(min=1e-30)

    def _limit(self, own: Tensor, factor: float) -> Errors:
        rows = self._row_errors(own)
        mean = factor * rows.mean().item() + STANDARD_ERRORS * rows.std().item() / len(rows) ** 0.5
        return Errors(FLOAT32_FLOOR + mean, WORST_ROW_FACTOR * (FLOAT32_FLOOR + factor * rows.max().item()))

    def _narrow_logits(self, folder: ModelFolder, dtype: str, picks: list[Picks]) -> tuple[Tensor, Tensor]:
        """Returns the 16-bit logits, free and with these picks. If eager attention overflows, the default is used."""
        logits = self._logits(model := _load(folder, dtype, "eager"))
        if not logits.isfinite().all():
            del model
            logits = self._logits(model := _load(folder, dtype, None))
        with watching_picks(model, picks):
            return logits, self._logits(model) if picks else logits

    @torch.no_grad()
    def _logits(self, model: Any) -> Tensor:
        outputs = (model(torch.tensor([text]), use_cache=False, logits_to_keep=SCORED_ROWS) for text in self.texts)
        return torch.cat([output.logits[0, -SCORED_ROWS:].float() for output in outputs])


def scored_positions(text: list[int]) -> range:
    return range(len(text))[-SCORED_ROWS:]


def first_layers(folder: ModelFolder, layers: int) -> ModelFolder:
    """Returns the model with its head after so many layers, and none of the later layers' tensors."""
    config = copy.deepcopy(folder.config)
    text = config.get_text_config()
    if layers >= (depth := text.num_hidden_layers):
        return folder
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == depth:
            setattr(text, name, value[:layers])
    text.num_hidden_layers = layers
    if shared := getattr(text, "num_kv_shared_layers", 0):  # they are counted from the last layer
        text.num_kv_shared_layers = max(0, shared - (depth - layers))
    tensors = {key: tensor for key, tensor in folder.tensors.items() if _layer(key) < layers}
    return replace(folder, config=config, tensors=tensors)


def dequantised(folder: ModelFolder, place: Path) -> ModelFolder:
    """Returns a copy with its quantised matrices in float32, since transformers reads few schemes unaided."""
    assembled = beyond_transformers(skeleton(folder.config), folder.tensors)
    if not assembled and not any(isinstance(stored, QuantisedTensor) for stored in folder.tensors.values()):
        return folder
    parts = {part for assembly in assembled.values() for part in assembly.parts}
    rest = {key: each for key, each in folder.tensors.items() if each.dtype in STORED_DTYPES and each not in parts}
    tensors = {key: _copied(stored) for key, stored in rest.items()}
    tensors |= {name: assembly.tensor(values_of).to_torch().contiguous() for name, assembly in assembled.items()}
    save_file(tensors, place / WEIGHTS_FILE, {"format": "pt"})
    return replace(folder, path=place)


def _copied(stored: StoredTensor) -> Tensor:
    return stored.to_torch().contiguous() if isinstance(stored, QuantisedTensor) else stored.to_torch().clone()


def with_plain_index(folder: ModelFolder, place: Path) -> ModelFolder:
    """Links to the shards under a new index, since transformers cannot read one that has a byte order mark."""
    if (index := read_index(folder.path)) is None:
        return folder
    for shard in set(index.values()):
        (place / shard).parent.mkdir(parents=True, exist_ok=True)
        (place / shard).symlink_to(folder.path / shard)
    (place / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return replace(folder, path=place)


def _layer(key: str) -> int:
    return next((int(part) for part in key.split(".") if part.isdigit()), 0)


def _change_last_bits(module: torch.nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
    """Perturbs values, so that every later rounding falls otherwise, as it would with sums in another order."""
    noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
    return embeddings * (1 + torch.finfo(torch.float32).eps * noise)


def _load(folder: ModelFolder, dtype: str, attention: str | None) -> Any:
    with _quiet():
        return auto_class(folder.config).from_pretrained(
            folder.path,
            config=copy.deepcopy(folder.config),
            generation_config=transformers.GenerationConfig(),
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            experts_implementation="eager",
            trust_remote_code=False,
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, which would list the tensors of every layer that was cut."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
