"""Lowers the little complex arithmetic in which some models write rotary, on real and imaginary parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from soar.frontend.traced import TracedOp
from soar.frontend.views import Unsupported, View, layout, share_source


@dataclass(frozen=True)
class Complex:
    """A traced tensor of complex64."""

    real: View
    imag: View


def lower_complex(call: TracedOp, move: Callable[[TracedOp], Any] | None) -> Any:
    """Lowers an op that takes or gives complex numbers. `move` lowers it for real ones, if it only moves data."""
    x = call.args[0]
    if call.name == "view_as_real":
        source, labels = share_source([x.real, x.imag])
        return View.checked(source, torch.stack(labels, -1), layout(call.example)[1])
    if getattr(call.example, "dtype", None) != torch.complex64:
        raise Unsupported("computes with complex numbers")
    if call.name == "view_as_complex" and isinstance(x, View):
        return Complex(*(View.checked(x.node, part, x.token_axis) for part in x.labels.unbind(-1)))
    if call.name == "polar":
        return _product(call, Complex(_apply(call, "cos", call.args[1]), _apply(call, "sin", call.args[1])), x)
    if call.name == "mul" and isinstance(x, Complex):
        return _product(call, x, call.args[1])
    if call.name == "to" and isinstance(x, Complex):
        return x
    if move and isinstance(x, Complex):
        return Complex(*(move(replace(call, args=(part, *call.args[1:]))) for part in (x.real, x.imag)))
    raise Unsupported("computes with complex numbers")


def _product(call: TracedOp, x: Complex, y: Any) -> Complex:
    if not isinstance(y, Complex):
        return Complex(_apply(call, "mul", x.real, y), _apply(call, "mul", x.imag, y))
    real = _apply(call, "sub", _apply(call, "mul", x.real, y.real), _apply(call, "mul", x.imag, y.imag))
    imag = _apply(call, "add", _apply(call, "mul", x.imag, y.real), _apply(call, "mul", x.real, y.imag))
    return Complex(real, imag)


def _apply(call: TracedOp, function: str, *operands: Any) -> View:
    return call.apply(function, *operands, dtype="float32")
