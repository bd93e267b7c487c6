"""The functions that carry a state: a stand-in is used only where it computes what the model's own function does."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from soar import SoarError
from soar.frontend.capture import capture
from soar.frontend.lower import lower
from tests.support.small_graphs import TOKENS, assert_close, evaluate, op_names

slow = pytest.mark.slow


def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, dilation=1, **_):
    past = functional.pad(hidden_states, ((weight.shape[1] - 1) * dilation, 0))
    return functional.conv1d(past, weight[:, None], bias, dilation=dilation, groups=len(weight))


def torch_chunk_gated_delta_rule(query, key, value, g, beta, eps=1e-6, memory=None, **_):
    q, k = (x[0] * torch.rsqrt(x[0].square().sum(2, keepdim=True) + eps) for x in (query, key))
    state, results = 0, []
    for token in range(len(q)):
        state = state * g[0, token, :, None, None].exp() * (memory is None or token % memory > 0)
        update = beta[0, token, :, None] * (value[0, token] - (k[token, ..., None] * state).sum(1))
        state = state + k[token, ..., None] * update[:, None]
        results.append((q[token, ..., None] * state).sum(1) * q.shape[2] ** -0.5)
    return torch.stack(results)[None], None


class Model(nn.Module):
    """`function(self, x)` of x [1, T, 24], in a module named `block`."""

    def __init__(self, function):
        super().__init__()
        self.embedding, self.block = nn.Embedding(8, 24), Block(function)

    def forward(self, tokens, positions, logit_rows):
        return self.block(self.embedding(tokens))[:, logit_rows]


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.taps = function, nn.Parameter(torch.randn(24, 3))

    def forward(self, x):
        return self.function(self, x)


def convolve(m, x, taps=3, **options):
    return causal_conv1d_fn(x.mT, m.taps[:, :taps], **options).mT


def recur(m, x, **options):
    """Has four heads, which share two heads of keys."""
    q, k = (part.unflatten(2, (2, 2)).repeat_interleave(2, 2) for part in (x[..., :4], x[..., 4:8]))
    v, g, beta = x[..., 8:16].unflatten(2, (4, 2)), -x[..., 16:20].exp() / 50, x[..., 20:].sigmoid()
    return torch_chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **options)[0].flatten(2)


def lowered(function):
    torch.manual_seed(0)
    model = Model(function).requires_grad_(False)
    return model, lower(capture(model, "cpu"), {})


def assert_lowers(function):
    model, graph = lowered(function)
    rows = torch.arange(len(TOKENS))
    assert_close(evaluate(graph, model.state_dict()), model(torch.tensor([TOKENS]), rows[None], rows)[0])
    return graph


def replace_function(monkeypatch, name, change):
    """Gives this file another function of that name, made from the one above."""
    monkeypatch.setattr(sys.modules[__name__], name, change(globals()[name]))


def test_a_dilated_convolution_and_the_original_is_back_afterwards():
    original = causal_conv1d_fn
    assert "causal_conv" in op_names(assert_lowers(lambda m, x: convolve(m, x, dilation=2, seq_idx=None)))
    assert causal_conv1d_fn is original


def test_one_tap_is_a_product():
    assert "causal_conv" not in op_names(assert_lowers(lambda m, x: convolve(m, convolve(m, x, taps=1), taps=1)))


def test_heads_that_repeat_their_keys_share_them():
    (node,) = (node for node in assert_lowers(recur).nodes() if node.op == "recurrence")
    assert [source.width for source in node.inputs] == [4, 4, 8, 4, 4]


@pytest.mark.parametrize(
    ("options", "scale"), [({"eps": 1e-7}, "0.001"), ({"memory": 64}, "1")], ids=["epsilon", "forgets after a chunk"]
)
def test_another_function_by_the_same_name_is_refused(options, scale, monkeypatch):
    def change(rule):
        return lambda *args, **kwargs: rule(*args, **kwargs, **options)

    replace_function(monkeypatch, "torch_chunk_gated_delta_rule", change)
    with pytest.raises(SoarError, match=rf"delta_rule in block: it is not the function .* about {scale}, "):
        lowered(recur)


@pytest.mark.parametrize(("floor", "cap"), [(-1, 2), pytest.param(-100, 1, marks=slow)], ids=["decay", "beta"])
def test_a_function_that_clamps_a_gate_is_refused(floor, cap, monkeypatch):
    def change(rule):
        return lambda q, k, v, g, beta, **_: rule(q, k, v, g.clamp(min=floor), beta.clamp(max=cap))

    replace_function(monkeypatch, "torch_chunk_gated_delta_rule", change)
    with pytest.raises(SoarError, match="on gates over their whole range"):
        lowered(recur)


def test_a_keyword_that_every_layer_is_given_is_refused_if_the_function_names_it(monkeypatch):
    def change(conv):
        return lambda x, taps, position_embeddings=1, **_: conv(x * position_embeddings, taps)

    replace_function(monkeypatch, "causal_conv1d_fn", change)
    with pytest.raises(SoarError, match=r"also takes position_embeddings(?!,)"):
        lowered(lambda m, x: convolve(m, x, position_embeddings=x.mT, use_cache=False))


@slow
def test_the_call_is_compared_with_its_own_flags():
    with pytest.raises(SoarError, match="causal_conv1d_fn in block: it is not the function"):
        lowered(lambda m, x: convolve(m, convolve(m, x), activation="silu"))  # which this file's function ignores


@slow
def test_a_function_that_does_not_run_on_the_cpu_is_refused(monkeypatch):
    replace_function(monkeypatch, "causal_conv1d_fn", lambda _: lambda *args: {}["cuda"])
    with pytest.raises(SoarError, match=r"cannot be compared .* KeyError\('cuda'\)"):
        lowered(convolve)


def across_channels(m, x):
    """Has a convolution take the columns for tokens."""
    return causal_conv1d_fn(x, x[0, :, :3])


REFUSED = {
    "an unknown flag": (lambda m, x: recur(m, x, scale=0.5), "also takes scale"),
    "an unknown tensor": (lambda m, x: convolve(m, x, seq_idx=x[..., 0]), "also takes seq_idx"),
    "unknown tensors": (lambda m, x: convolve(m, x, gates=(x, x)), "also takes gates"),
    "an initial state": (lambda m, x: recur(m, x, initial_state=m.taps), "starts from a state of its own"),
    "the final state": (lambda m, x: recur(m, x, output_final_state=True), "also takes output_final_state"),
    "a long reach": (lambda m, x: convolve(m, x, dilation=33), "reaches back 66 tokens"),
    "no taps": (lambda m, x: convolve(m, x, taps=0), "empty"),
    "two sequences": (lambda m, x: convolve(m, torch.cat([x, x])), "other than one sequence"),
    "across channels": (across_channels, "other than one sequence"),
    "the parts of a token": (lambda m, x: convolve(m, x.repeat(1, 1, 2).view(1, -1, 24)).view(1, -1, 48), "parts of a"),
    "backwards": (lambda m, x: convolve(m, x.flip(1)), "mixes tokens"),
    "a sum over tokens beside it": (lambda m, x: convolve(m, x).cumsum(1), "each token alone"),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name.startswith("an ") else slow) for name in REFUSED])
def test_refuses_with_the_module_and_the_reason(name):
    function, reason = REFUSED[name]
    with pytest.raises(SoarError, match=f"in block: it .*{reason}"):
        lowered(function)
