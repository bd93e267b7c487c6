"""Puts the stand-ins in place while a model is traced, and afterwards checks each call against what it replaced.

A function's name proves nothing about what it computes. So every call leaves a marker in the trace, with its flags and
the shapes of its tensors, and both functions are then run on random tensors of those shapes.
"""

import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from soar.frontend.stand_ins import STAND_INS
from soar.frontend.views import Unsupported, layout

# What models give every layer, and that means nothing to these functions.
PASSED_ALONG = frozenset({"position_ids", "position_embeddings", "logits_to_keep", "use_cache", "return_dict"})
# They may be given, if they are false.
OUTPUT_SWITCHES = frozenset(
    {"output_final_state", "return_final_states", "return_last_state"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)
TOLERANCE = 1e-4  # relative to the largest result
DEFAULT_CHUNK = 64
SAMPLE_HEADS = 2  # the most key heads in a sample, and the most heads that share one


class Sampling(NamedTuple):
    """The range of the values in one comparison."""

    scale: float
    wide_gates: bool = False

    def __str__(self) -> str:
        return "gates over their whole range" if self.wide_gates else f"values of about {self.scale:g}"


# A lost state shows in the first, a wrong epsilon in the second, and a clamped gate in the third.
SAMPLINGS = Sampling(1.0), Sampling(1e-3), Sampling(1.0, wide_gates=True)


class ReplacedCall(NamedTuple):
    """A call of a replaced function, with its arguments under the stand-in's names."""

    source: str  # the Python module that has the function
    name: str
    positional: list[str]
    tensors: list[str]
    flags: dict[str, Any]
    dropped: list[str]  # the keywords of PASSED_ALONG that it gave


@torch.library.custom_op("soar::replaced", mutates_args=())
def replaced(result: Tensor, tensors: list[Tensor], call: str) -> Tensor:
    """Marks the result of a stand-in in a trace. `call` is a ReplacedCall in JSON."""
    return result.clone()


@replaced.register_fake
def _replaced_shape(result: Tensor, *_: object) -> Tensor:
    return torch.empty_like(result)


@contextmanager
def standing_in(model: torch.nn.Module) -> Iterator[None]:
    """Replaces the functions that have stand-ins, in the files that define a model's modules."""
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    with ExitStack() as stack:
        for source in filter(None, sources):
            for name in STAND_INS.keys() & vars(source).keys():
                stack.callback(setattr, source, name, getattr(source, name))
                setattr(source, name, _marking(source.__name__, name))
        yield


def _marking(source: str, name: str) -> Callable[..., Any]:
    """Returns a function that runs a stand-in on the arguments that it knows, and marks the result with them all."""
    stand_in = STAND_INS[name].function
    parameters = inspect.signature(stand_in).parameters
    known = tuple(parameters)
    ordered = tuple(key for key, each in parameters.items() if each.kind != each.KEYWORD_ONLY)

    def call(*args: Any, **kwargs: Any) -> Any:
        positional = [ordered[place] if place < len(ordered) else f"argument {place + 1}" for place in range(len(args))]
        given = {key: args[place] for place, key in enumerate(positional)}
        given.update({key: value for key, value in kwargs.items() if key not in PASSED_ALONG})
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        flags = {key: _as_flag(value) for key, value in given.items() if key not in tensors}
        dropped = [key for key in kwargs if key in PASSED_ALONG]
        description = _describe(source, name, positional, list(tensors), flags, dropped)
        result = stand_in(**{key: value for key, value in given.items() if key in known})
        marked = replaced(_first(result), list(tensors.values()), description)
        return (marked, *result[1:]) if isinstance(result, tuple) else marked

    return call


def _as_flag(value: Any) -> Any:
    """Returns a value that JSON can hold. Any other becomes a word, so that the call can still be refused by name."""
    if isinstance(value, tuple | list):
        return [_as_flag(each) for each in value]
    return value if value is None or isinstance(value, bool | int | float | str) else "an object"


@torch.compiler.assume_constant_result
def _describe(*fields: Any) -> str:
    return json.dumps(fields)


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def markers(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.soar.replaced.default))


def function_name(marker: fx.Node) -> str:
    return _call_of(marker).name


def _call_of(marker: fx.Node) -> ReplacedCall:
    return ReplacedCall(*json.loads(str(marker.args[2])))


def check_and_remove(marker: fx.Node, passed: set[str]) -> None:
    """Takes a marker out of its trace, if the stand-in is faithful to its call. `passed` has those already checked."""
    result: Any = marker.args[0]
    tensors: Any = marker.args[1]
    call = _call_of(marker)
    _check_arguments(call)
    layouts = {name: layout(tensor.meta["val"]) for name, tensor in zip(call.tensors, tensors, strict=True)}
    if (key := repr((call, layouts))) not in passed:
        shapes = _sample_shapes(call, layouts)
        for sampling in SAMPLINGS:
            _compare(call, shapes, sampling)
        passed.add(key)
    marker.replace_all_uses_with(result)
    marker.graph.erase_node(marker)


def _check_arguments(call: ReplacedCall) -> None:
    known = inspect.signature(STAND_INS[call.name].function).parameters
    flags = [key for key, value in call.flags.items() if (value if key in OUTPUT_SWITCHES else value is not None)]
    unknown = [key for key in (*call.tensors, *flags) if key not in known]
    unknown += [key for key in call.dropped if key in inspect.signature(_original(call)).parameters]
    if any(key.startswith("initial_state") for key in unknown):
        raise Unsupported("starts from a state of its own, and SOAR starts every sequence from none")
    if unknown:
        raise Unsupported(f"also takes {', '.join(unknown)}")


def _sample_shapes(call: ReplacedCall, layouts: Mapping[str, tuple[list[int], int | None]]) -> dict[str, list[int]]:
    """Returns the call's shapes, with more tokens than a chunk. With all heads, an original may need gigabytes."""
    shapes = {name: list(shape) for name, (shape, _) in layouts.items()}
    for name, (shape, token_axis) in layouts.items():
        if 0 in shape:
            raise Unsupported("computes with an empty tensor")
        if token_axis is not None and shape[0] != 1:
            raise Unsupported("is given something other than one sequence of tokens")
        if token_axis is not None:
            shapes[name][token_axis] = call.flags.get("chunk_size", DEFAULT_CHUNK) + 7
    head_axes = {name: axis for name, axis in STAND_INS[call.name].head_axes.items() if name in shapes}
    counts = {name: shapes[name][axis] for name, axis in head_axes.items()}
    for name, axis in head_axes.items():
        key_heads = min(counts.values())
        shapes[name][axis] = min(key_heads, SAMPLE_HEADS) * min(counts[name] // key_heads, SAMPLE_HEADS)
    return shapes


def _sample(name: str, shape: list[int], sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Returns a random operand. Keys are short, so that a state stays bounded."""
    if name in ("g", "A", "beta", "dt"):
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return _gate(name, uniform, sampling.wide_gates)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise * sampling.scale * (shape[-1] ** -0.5 if name in ("query", "key") else 1)


def _gate(name: str, uniform: Tensor, is_wide: bool) -> Tensor:
    """Spreads values in [0, 1) over a gate's range. Unless that is wide, decays are slow, so that a state lasts."""
    if name in ("g", "A"):
        return -30 * 1e-4**uniform if is_wide else -0.1 * uniform
    if name == "beta":
        return 2 * uniform if is_wide else uniform
    return 20 * uniform - 10 if is_wide else uniform


def _original(call: ReplacedCall) -> Callable[..., Any]:
    """Returns the replaced function without its decorators, which would choose a GPU kernel if one is installed."""
    function: Any = getattr(sys.modules[call.source], call.name)
    if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _compare(call: ReplacedCall, shapes: Mapping[str, list[int]], sampling: Sampling) -> None:
    generator = torch.Generator().manual_seed(0)
    given = call.flags | {name: _sample(name, shape, sampling, generator) for name, shape in shapes.items()}
    stand_in = STAND_INS[call.name].function
    got = _first(stand_in(**{key: given[key] for key in given.keys() & inspect.signature(stand_in).parameters}))
    original = _original(call)
    keywords = {key: value for key, value in given.items() if key not in call.positional}
    try:
        wanted = _first(original(*(given[key] for key in call.positional), **keywords))
    except Exception as error:  # the model's own code
        raise Unsupported(f"cannot be compared with SOAR's version, since on the CPU it raises {error!r}") from error
    if got.shape != wanted.shape:
        raise Unsupported(f"gives the shape {list(wanted.shape)}, where SOAR's version gives {list(got.shape)}")
    difference = float((got - wanted).abs().max() / wanted.abs().max())
    if not difference <= TOLERANCE:
        raise Unsupported(
            f"is not the function that SOAR knows by that name: on {sampling}, "
            f"the two differ by {difference:.2g} of the largest result"
        )
