"""Holds a tokenizer that transformers made from a SentencePiece model to what that model itself does."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers

from soar.models.files import SENTENCEPIECE_FILES, find_files
from soar.runtime.errors import SoarError

PROBE = "the cat is on the mat, and it has 12 hats"


@dataclass(frozen=True)
class SentencePieceModel:
    """What a folder's SentencePiece model does to a probe text."""

    name: str
    pieces: list[str]  # of PROBE

    @classmethod
    def find(cls, folder: Path) -> "SentencePieceModel | None":
        if not (found := find_files(folder, *SENTENCEPIECE_FILES)):
            return None
        try:
            import_module("google.protobuf")  # transformers reads the file with it
            processor = import_module("sentencepiece").SentencePieceProcessor(model_file=str(found[0]))
        except ModuleNotFoundError:
            raise SoarError(
                f"It has {found[0].name} and no tokenizer.json. Run `pip install sentencepiece protobuf`."
            ) from None
        except (OSError, RuntimeError):
            raise SoarError(f"{found[0].name} is not a SentencePiece model. Add the model's tokenizer.json.") from None
        return cls(found[0].name, [processor.id_to_piece(token) for token in processor.encode(PROBE)])

    @property
    def adds_prefix_space(self) -> bool:
        return self.pieces[0].startswith("▁")

    def defaults(self) -> dict[str, Any]:
        """Returns the tokenizer settings under which transformers follows this model."""
        return {"add_prefix_space": self.adds_prefix_space, "legacy": True}

    def align(self, tokenizer: Tokenizer, add_prefix_space: bool) -> None:
        """Mends the one known difference, and refuses a tokenizer that still splits otherwise."""
        if tokenizer.normalizer is None and getattr(tokenizer.pre_tokenizer, "prepend_scheme", None) == "always":
            # SentencePiece puts a space even before a text that starts with one. Metaspace does not.
            tokenizer.normalizer = normalizers.Replace(Regex(r"\A "), "  ")
        pieces = [tokenizer.id_to_token(token) for token in tokenizer.encode(PROBE, add_special_tokens=False).ids]
        if add_prefix_space == self.adds_prefix_space and pieces != self.pieces:
            raise SoarError(
                f"Transformers converts {self.name} into a tokenizer that splits text otherwise. "
                "Add the model's tokenizer.json, or run `pip install -U transformers`."
            )
