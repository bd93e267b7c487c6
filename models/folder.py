"""Opens a model folder or hub id, and refuses early what SOAR cannot run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from transformers import PreTrainedConfig

from soar.models.checkpoint import INDEX_FILE, NOT_GGUF, WEIGHTS_FILE, read_checkpoint, tied_copies_differ
from soar.models.config import read_config
from soar.models.files import ADAPTER_FILE, CONFIG_FILE, find_files, read_json
from soar.models.hub import Snapshot, explain_hub_errors
from soar.models.kinds import is_multimodal, skeleton
from soar.models.mtp import split_off_head, states_head
from soar.models.quantised.matrices import ACTIVATION_SCALE, group_tensors
from soar.models.quantised.reader import read_scheme
from soar.models.quantised.scheme import Scheme
from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError
from soar.runtime.options import DTYPES


@dataclass(frozen=True)
class ModelFolder:
    """A model on disk: its checked config, and where its tensors are."""

    path: Path
    config: PreTrainedConfig
    tensors: dict[str, StoredTensor]  # by checkpoint key. The tensors of a quantised matrix are one `QuantisedTensor`.
    scheme: Scheme | None  # how its config says that it is quantised
    mtp_tensors: dict[str, StoredTensor] = field(default_factory=dict)  # of its MTP head, by their names in that

    @property
    def has_mtp_head(self) -> bool:
        """Many configs state a head that their checkpoint leaves out, so they count only where there is none."""
        return bool(self.mtp_tensors) if self.tensors else states_head(self.config)

    @property
    def dtype(self) -> str:
        """The dtype that transformers would choose: what the config says, else what the checkpoint holds."""
        stated = [str(each.dtype).removeprefix("torch.") for each in (self.config, self.config.get_text_config())]
        stored = (tensor.dtype for key, tensor in self.tensors.items() if not re.search(ACTIVATION_SCALE, key))
        unstated = "bfloat16" if self.scheme else "float32"  # gpt-oss states none, and is stored in bfloat16
        return next((dtype for dtype in chain(stated, stored) if dtype in DTYPES), unstated)


def open_model(
    model: str | os.PathLike, *, weights: bool = True, revision: str | None = None, download_dir: str | None = None
) -> ModelFolder:
    """Reads the config and the tensors' headers. From the hub, weights come only after the config has passed."""
    name, path = os.fspath(model), Path(model).expanduser()
    if name and path.is_dir():
        path = path.absolute()
        config, scheme = _read_config(path, name), read_scheme(path, name)
        if weights:
            _refuse_adapter(path, name)
    elif path.is_file():
        raise SoarError(f"{name} is a file. " + (NOT_GGUF if path.suffix == ".gguf" else "Give the model's folder."))
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII):
        with explain_hub_errors(name, revision):
            snapshot = Snapshot.open(name, revision, download_dir)
            path, config = snapshot.path, _read_config(snapshot.path, name)
            snapshot.fetch_scheme()
            scheme = read_scheme(path, name)
            snapshot.fetch_text_files(is_multimodal(config))
            if weights:
                _refuse_adapter(path, name)
                snapshot.fetch_weights()
    else:
        raise SoarError(f"The folder '{name}' does not exist. Give a model folder, or a hub id like Qwen/Qwen3-0.6B.")
    tensors = group_tensors(read_checkpoint(path), scheme or Scheme()) if weights else {}
    if weights:
        _check_one_set_of_weights(path, config)
    tensors, mtp_tensors = split_off_head(config, tensors)
    if _has_own_head(config, tensors):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return ModelFolder(path, config, tensors, scheme, mtp_tensors)


def _read_config(path: Path, name: str) -> PreTrainedConfig:
    if not find_files(path, CONFIG_FILE):
        _refuse_adapter(path, name)
        if gguf := next(path.glob("*.gguf"), None):
            raise SoarError(f"{name} holds {gguf.name} and no config.json. {NOT_GGUF}")
        raise SoarError(f"{name} has no config.json. Give the folder that the model was saved to.")
    return read_config(path / CONFIG_FILE, name)


def _refuse_adapter(path: Path, name: str) -> None:
    """Refuses a folder with a LoRA adapter, which transformers would apply to the weights beside it."""
    if not find_files(path, ADAPTER_FILE):
        return
    base = read_json(path / ADAPTER_FILE).get("base_model_name_or_path") or "a base model that it does not name"
    remedy = "Merge the LoRA adapter into its base (peft's merge_and_unload), save that, and use it."
    if find_files(path, WEIGHTS_FILE, INDEX_FILE):
        raise SoarError(
            f"{name} holds an adapter beside its weights, made for {base}. {remedy} "
            f"If it is merged, remove {ADAPTER_FILE}."
        )
    raise SoarError(f"{name} holds an adapter ({ADAPTER_FILE}) for {base}. {remedy}")


def _check_one_set_of_weights(path: Path, config: PreTrainedConfig) -> None:
    """Refuses a folder from which transformers would load other weights than those that were found."""
    if getattr(config, "transformers_weights", None) == INDEX_FILE and (path / WEIGHTS_FILE).exists():
        raise SoarError(f"The config.json of {path} names {INDEX_FILE}, but {WEIGHTS_FILE} is there too. Remove one.")


def _has_own_head(config: PreTrainedConfig, tensors: Mapping[str, StoredTensor]) -> bool:
    """Returns whether the config ties a head that is stored with other values. from_pretrained then unties it."""
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    tables = [tensor for tensor in tensors.values() if tensor.shape[:1] == (vocab_size,)]
    if len(tables) < 2 or not getattr(config, "tie_word_embeddings", False):
        return False
    return tied_copies_differ(skeleton(config), tensors)
