"""Opens a model folder or hub id, and refuses early what SOAR cannot run."""

import glob
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm
from transformers import AutoConfig, PreTrainedConfig

from soar.models.checkpoint import INDEX_FILE, WEIGHTS_FILE, read_checkpoint, read_index, read_json, tied_copies_differ
from soar.models.kinds import SEE_MODELS, check_kind, skeleton
from soar.models.quantised import Scales, is_fp8, split_scales
from soar.runtime.errors import SoarError
from soar.runtime.tensor_file import StoredTensor

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
SETTINGS_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
PUBLISHED_IN_FP8 = "published_in_fp8"  # in a config, for the quantization_config that transformers must not act on
ADAPTER_FILE = "adapter_config.json"
# These say how transformers is to run a model, and change nothing that it computes.
RUN_SETTINGS = (
    "attn_implementation",
    "_attn_implementation",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
)
NOT_GGUF = "SOAR does not read GGUF: use the safetensors model that it was made from."
NOT_ADAPTER = "Merge a LoRA adapter into its base model (peft's merge_and_unload), save that, and use it."


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: PreTrainedConfig
    tensors: dict[str, StoredTensor]  # by checkpoint key
    scales: Scales

    @property
    def is_fp8(self) -> bool:
        return bool(self.scales) if self.tensors else getattr(self.config, PUBLISHED_IN_FP8, False)


def open_model(
    model: str | os.PathLike, *, weights: bool = True, revision: str | None = None, download_dir: str | None = None
) -> ModelFolder:
    """Reads the config and the tensors' headers. From the hub, weights come only after the config has passed."""
    name, path = os.fspath(model), Path(model).expanduser()
    if name and path.is_dir():
        path = path.absolute()
        config = _read_config(path, name)
    elif path.is_file():
        raise SoarError(f"{name} is a file. " + (NOT_GGUF if path.suffix == ".gguf" else "Give the model's folder."))
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII):
        with _explain_hub_errors(name, revision):
            found = huggingface_hub.hf_hub_download(name, "config.json", revision=revision, cache_dir=download_dir)
            path = Path(found).parent.absolute()
            config = _read_config(path, name)
            _download_rest(name, path, weights, download_dir)
    else:
        raise SoarError(f"The folder '{name}' does not exist. Give a model folder, or a hub id like Qwen/Qwen3-0.6B.")
    tensors, scales = split_scales(read_checkpoint(path) if weights else {})
    if weights:
        _check_one_set_of_weights(path, config)
    if _has_own_head(config, tensors):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return ModelFolder(path, config, tensors, scales)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download_rest(repo: str, snapshot: Path, weights: bool, download_dir: str | None) -> None:
    def fetch(*patterns: str, is_long: bool) -> None:
        # A snapshot is named after its commit. Asking for that keeps a moving branch from mixing two versions.
        options: dict[str, Any] = {"revision": snapshot.name, "cache_dir": download_dir, "allow_patterns": [*patterns]}
        options["tqdm_class"] = None if is_long and sys.stderr.isatty() else _NoBar
        try:
            huggingface_hub.snapshot_download(repo, **options)
        except hub_errors.HfHubHTTPError:
            raise
        except (hub_errors.OfflineModeIsEnabled, hub_errors.HTTPError):
            # Given a commit and no network, huggingface_hub 1.x does not turn to its cache unasked.
            huggingface_hub.snapshot_download(repo, local_files_only=True, **options)

    either = (WEIGHTS_FILE, INDEX_FILE) if weights else ()
    is_cached = any((snapshot / file).exists() for file in either)
    fetch(*VOCABULARY_FILES, *SETTINGS_FILES, ADAPTER_FILE, *either, is_long=weights and not is_cached)
    if weights and (index := read_index(snapshot)):
        shards = sorted(set(index.values()))
        fetch(*map(glob.escape, shards), is_long=not all((snapshot / shard).exists() for shard in shards))


@contextmanager
def _explain_hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise SoarError(
            f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise SoarError(
            f"{repo} is neither a folder nor a model on the hub. Check the name; if it is private, run `hf auth login`."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise SoarError(f"{repo} has no revision '{revision}'. Give one of its branches, tags or commits.") from None
    except hub_errors.RemoteEntryNotFoundError:
        raise SoarError(f"{repo} has no config.json, so it is not a whole model. {NOT_GGUF} {NOT_ADAPTER}") from None
    except (OSError, hub_errors.HTTPError) as error:
        raise SoarError(
            f"{repo} is not a folder, is not whole in the hub cache, and could not be downloaded. "
            f"Check the name, the network, HF_HUB_OFFLINE and the free disk space. The cause: {error}"
        ) from None


def _read_config(path: Path, name: str) -> PreTrainedConfig:
    file = path / "config.json"
    if not file.is_file():
        if (path / ADAPTER_FILE).exists():
            raise SoarError(f"{name} holds only an adapter ({ADAPTER_FILE}). {NOT_ADAPTER}")
        if gguf := next(path.glob("*.gguf"), None):
            raise SoarError(f"{name} holds {gguf.name} and no config.json. {NOT_GGUF}")
        raise SoarError(f"{name} has no config.json. Give the folder that the model was saved to.")
    settings = read_json(file)
    if is_fp8(settings.get("quantization_config")):
        settings[PUBLISHED_IN_FP8] = bool(settings.pop("quantization_config"))
    _check_settings(settings, name)
    settings.pop("auto_map", None)  # so that nothing later can reach the folder's code
    settings = {key: value for key, value in settings.items() if key not in RUN_SETTINGS}
    # AutoConfig reads only files, and none that starts with a byte order mark.
    with tempfile.TemporaryDirectory() as clean:
        (Path(clean) / file.name).write_text(json.dumps(settings))
        try:
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # each config class validates in its own way
            cause = " ".join(str(error).split())
            raise SoarError(f"{file} is not a valid config ({cause}). Mend it, or download it again.") from None
    config.name_or_path = name  # AutoTokenizer corrects some tokenizers by their hub id
    check_kind(config, name)
    return config


def _check_settings(settings: Mapping[str, Any], name: str) -> None:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in settings:
            raise SoarError(f"{name} ({kind}) exists only as remote code, which SOAR never runs. {SEE_MODELS}")
        if not kind:
            raise SoarError(f"The config.json of {name} has no model_type. Use a model saved by transformers.")
        raise SoarError(
            f"transformers {transformers.__version__} does not know the model type '{kind}' of {name}. "
            f"If it is new, run `pip install -U transformers`. {SEE_MODELS}"
        )
    for section in (settings, settings.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(section, dict) and (scheme := section.get(key)):
                method = scheme.get("quant_method", key) if isinstance(scheme, dict) else scheme
                raise SoarError(f"{name} is quantised ({method}), which SOAR cannot read. Use the unquantised model.")
    if (file := settings.get("transformers_weights")) not in (None, WEIGHTS_FILE, INDEX_FILE):
        raise SoarError(f"{name} keeps its weights in {file}. Save it again with transformers' save_pretrained.")


def _check_one_set_of_weights(path: Path, config: PreTrainedConfig) -> None:
    """In these folders, transformers would load other weights than those that were found."""
    if (path / ADAPTER_FILE).exists():
        raise SoarError(
            f"{path} holds an adapter beside its weights. {NOT_ADAPTER} If it is merged, remove {ADAPTER_FILE}."
        )
    if getattr(config, "transformers_weights", None) == INDEX_FILE and (path / WEIGHTS_FILE).exists():
        raise SoarError(f"The config.json of {path} names {INDEX_FILE}, but {WEIGHTS_FILE} is there too. Remove one.")


def _has_own_head(config: PreTrainedConfig, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether the config ties a head that is stored with other values. from_pretrained then unties it."""
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    tables = [tensor for tensor in tensors.values() if tensor.shape[:1] == (vocab_size,)]
    if len(tables) < 2 or not getattr(config, "tie_word_embeddings", False):
        return False
    return tied_copies_differ(skeleton(config), tensors)
