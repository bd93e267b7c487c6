"""NVIDIA's ModelOpt: FP8 and NVFP4, for the whole model or layer by layer."""

from dataclasses import dataclass

from soar.formats.base import Shape
from soar.formats.fp4 import Nvfp4
from soar.models.quantised import fp4
from soar.models.quantised.fp8 import Fp8Layout
from soar.models.quantised.layout import CODES, FACTORS, SCALES, Layout, Members, QuantisedTensor
from soar.models.quantised.plain import PlainMatrix
from soar.models.quantised.scheme import Scheme, Settings, Unreadable, rules
from soar.runtime.artifact.tensor_file import StoredTensor

FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
UNREADABLE_SETTINGS = ("pre_quant_scale", "has_zero_point", "weight_scale_encoding")


@dataclass(frozen=True)
class ModelOptNvfp4(Layout):
    """The codes keep the matrix's own key. A stack that the model holds as [experts, inputs, outputs] stays so."""

    def key_of(self, key: str, tensor: StoredTensor) -> str | None:
        return key if tensor.dtype == "uint8" else None

    def member_keys(self, key: str) -> dict[str, str]:
        stem = key if key.endswith(".weight") else f"{key}_weight"
        return {f"{stem}_scale": SCALES, f"{stem}_scale_2": FACTORS}

    def shape(self, members: Members) -> Shape:
        *stack, height, width = members[CODES].shape
        return (*stack, 2 * height, width) if _is_by_column(members) else (*stack, height, 2 * width)

    def stated_format(self, dtype: str) -> Nvfp4:
        return Nvfp4()

    def read(self, matrix: QuantisedTensor, transposed: bool) -> PlainMatrix | None:
        if transposed != _is_by_column(matrix.members):
            return None
        return fp4.nvfp4(matrix, divides=False, transposed=transposed)


def _is_by_column(members: Members) -> bool:
    codes = members[CODES].shape
    return len(codes) == 3 and SCALES in members and members[SCALES].shape[-1:] == codes[-1:]


def read_scheme(settings: Settings) -> Scheme:
    """hf_quant_config.json has its settings under `quantization`. Those of config.json, which has them bare, win."""
    settings = {**settings.get("quantization", {}), **settings}
    left_out = [*rules(settings.get("ignore") or settings.get("exclude_modules"), None)]
    if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
        # Early releases never quantised the head, and listed nothing. Later ones list it if they leave it out.
        return Scheme(left_out, _layout(settings), default_takes_head=bool(left_out))
    layers = settings["quantized_layers"].items()
    return Scheme([*left_out, *(rule for name, own in layers for rule in rules([name], _layout(own)))])


def _layout(settings: Settings) -> Layout | None:
    if settings["quant_algo"] is None:  # only its KV cache was quantised
        return None
    algorithm = settings["quant_algo"].upper()
    if algorithm not in (*FP8_ALGORITHMS, *NVFP4_ALGORITHMS):
        raise Unreadable(algorithm)
    if feature := next(filter(settings.get, UNREADABLE_SETTINGS), None):
        raise Unreadable(feature)
    if algorithm in FP8_ALGORITHMS:
        return Fp8Layout(has_fp8_input=True)
    if (group := settings.get("group_size")) not in (None, Nvfp4.group):
        raise Unreadable(f"NVFP4 in groups of {group}")
    return ModelOptNvfp4()
