"""Hand-written torch modules through capture and lowering: the same numbers, or a refusal that says where and why."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from soar import SoarError, pipeline
from soar.frontend.capture import attention, capture
from soar.frontend.experts import indexed_linear
from soar.frontend.lower import lower
from soar.frontend.views import SAMPLE_TOKENS, Unsupported, View
from tests.support.small_graphs import (
    TOKENS,
    assert_close,
    evaluate,
    hidden,
    interpret,
    op_names,
    weight,
)


class Block(nn.Module):
    """`function(self, x)` of x [1, T, 12], with weights to hand."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.vector, self.matrix, self.gains = (nn.Parameter(torch.randn(shape)) for shape in (12, (12, 12), (3, 4)))
        self.experts = nn.Parameter(torch.randn(12, 2, 4))
        self.register_buffer("table", torch.randn(64, 12), persistent=False)

    def forward(self, x, positions):
        self.positions = positions
        return self.function(self, x)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.embedding, self.block = nn.Embedding(8, 12), Block(function)

    def forward(self, tokens, positions, logit_rows):
        x = self.embedding(tokens)[0].view(-1, 3, 4)
        if x.is_meta:
            x = attention(x, x, x, 0.5, None, None, None, "")
        else:
            x = functional.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3, is_causal=True).transpose(0, 1)
        return self.block(x.flatten(1)[None], positions)[:, logit_rows]


def lowered(function, buffers=True):
    torch.manual_seed(0)
    model = Model(function).eval().requires_grad_(False)
    program = capture(copy.deepcopy(model).to("meta"))
    return model, lower(program, dict(model.named_buffers()) if buffers else {})


def heads(x):
    return x.unflatten(-1, (3, 4))


def each_function(m, x):
    positive = x.abs() + 0.5
    return (
        *(function(x) for function in (torch.neg, torch.square, torch.exp, torch.sin, torch.cos, torch.erf)),
        *(function(x) for function in (torch.tanh, torch.sigmoid, torch.relu, functional.silu, functional.gelu)),
        *(function(positive) for function in (torch.reciprocal, torch.sqrt, torch.rsqrt, torch.log, torch.log1p)),
        *(function(x, m.vector) for function in (torch.sub, torch.div, torch.maximum, torch.minimum)),
        *(positive**power for power in (1, 2, 3, 4, 0.5, -0.5, -1)),
        *(x.clamp(-0.5, 0.2), x.clamp(max=0.1), x.clamp(0.1), 1 - x, 2 / positive),
        *(functional.gelu(x, approximate="tanh"), functional.softplus(x * 15), torch.expm1(x)),
        *(torch.min(x, m.vector), torch.max(x, m.vector), torch.floor(x * 3), x * (m.positions / 4).floor()[..., None]),
        *(torch.where(chosen, x.exp(), m.vector) for chosen in (x > 0, x >= m.vector, x < m.vector)),
        *(torch.where(x > 0, (x + 0.5).log(), x), torch.where(x > 0, x, (200 * x).exp())),
        *(x * chosen for chosen in (x.relu() > 0, x.relu() >= 0, x.relu() < 0, x.relu() <= 0)),
    )


def in_place(m, x):
    y = x.clone().mul_(2)
    y += m.vector
    return heads(y).relu_(), functional.silu(x * 3, inplace=True)


def through_slices(m, x):
    y = x * 2
    earlier, part = y.exp(), y[..., 2:6]
    doubled = y[..., :3].mul_(2)
    y[0, :, 1::4] = x[0, :, :1]
    y /= y.abs().sum(-1, keepdim=True)
    filled = x.new_empty(*x.shape[:2], 2, 12)
    filled[:, :, 0], filled[:, :, 1] = x, y
    return y, earlier, part, doubled, filled


def routed(m, x):
    values, ids = x.topk(3)
    groups = heads(x).topk(2)[0].sum(-1)
    kept = torch.zeros_like(groups).scatter_(2, groups.topk(2)[1], 1).bool()
    largest, place = heads(x).max(2)
    return (
        *(values, x.exp().gather(2, ids), m.vector[ids], m.matrix[ids], m.table[0][ids], largest, m.vector[place]),
        *(heads(x).masked_fill(~kept[..., None], -3), x.scatter(2, ids, values.exp()), x.scatter(2, place, 0.5)),
        *(m.vector[torch.cat([ids[..., 1:], x.argmax(-1, keepdim=True)], -1)], x * x.scatter(2, x.topk(12)[1], 2.0)),
        indexed_linear(heads(x[0])[:, :1], m.experts, ids[0], False)[None],
        indexed_linear(x[0, :, :6].unflatten(1, (3, 2)), m.experts, ids[0], True)[None],
    )


def in_complex_numbers(m, x):
    turns = torch.polar(m.vector[:2].abs(), m.positions[..., None] * m.vector[2:4]) * 1.5
    return (torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2, 2))) * turns.unsqueeze(2)),)


def replacing_ids(m, x):
    ids = m.positions.clone()
    ids[ids == 1] = 7
    return (x + m.matrix[torch.where((m.positions == 2) | (m.positions == 3), 11, ids)],)


FAITHFUL = {
    "views": lambda m, x: (
        heads(x).transpose(2, 3),
        heads(x).permute(3, 0, 2, 1).exp().movedim(3, 0).movedim(2, 0),
        heads(x)[:, :, 1, ::2],
        x.view(x.shape[1], 2, 6).flip(2).unsqueeze(0),
        x[:, : x.shape[1], 5:],
        x.narrow(2, 3, 4).repeat(1, 1, 2).repeat_interleave(3, -1),
        x.index_select(2, torch.arange(11, 0, -3, device=x.device)),
    ),
    "joins": lambda m, x: (
        torch.cat(x.chunk(3, -1)[::-1], -1),
        torch.stack([x.exp(), x, x.exp()], -1),
        torch.cat([x.sin().split([5, 7], -1)[1], x[..., 12:], x], -1),
        torch.stack(heads(x).unbind(3), 2),
        x * torch.cat([m.vector[6:], m.table[0, :6]]),
    ),
    "reductions": lambda m, x: (
        x - x.mean(-1, keepdim=True),
        heads(x).sum(2),
        heads(x).mean((3, 2))[..., None],
        heads(x) * heads(x).mean(2, keepdim=True),
    ),
    "broadcasts": lambda m, x: (
        x[..., :1].expand(-1, -1, 5).exp(),
        x[..., :3, None] * x[..., None, 8:],
        heads(x) * m.gains,
        x + m.vector.expand(1, x.shape[1], 12),
        (m.table[0, :, None][None] @ m.positions[:, None].float()).transpose(1, 2),
    ),
    "norms": lambda m, x: (
        functional.layer_norm(x, (12,), m.vector, m.vector.exp(), 0.1),
        functional.layer_norm(heads(x), (3, 4)),
        functional.rms_norm(heads(x), (4,), m.gains[1], 0.1),
    ),
    "products": lambda m, x: (
        functional.linear(x, m.matrix, m.vector),
        x @ m.matrix,
        x @ m.matrix.T,
        (m.matrix @ x.mT).mT,
        x @ m.matrix.t().transpose(0, 1),
        torch.addmm(m.vector, x[0], m.matrix)[None],
        functional.embedding(m.positions + 2, m.matrix),
        m.matrix[m.positions],
        torch.outer(m.positions[0].float(), m.vector)[None],
    ),
    "heads as tokens": lambda m, x: (
        (functional.rms_norm(x.reshape(-1, 4), (4,), m.gains[1], 0.1) * x.flip(2).reshape(-1, 4)).view(1, -1, 12),
    ),
    "all the tokens": lambda m, x: (x.tensor_split([x.shape[1]], 1)[0], x[:, -x.shape[1] :]),
    "functions": each_function,
    "copies": lambda m, x: (x.double().exp().float(), functional.dropout(x, 0.5, False), x.detach().contiguous()),
    "routing": routed,
    "complex numbers": in_complex_numbers,
    "replaced ids": replacing_ids,
    "in place": in_place,
    "through slices": through_slices,
    "masks": lambda m, x: (
        x * m.positions.bool().float()[..., None],
        x.masked_fill(~(x > 0) | (m.positions == 2)[..., None], 3.0),
        torch.where((x.relu() != 0) & (x < 1), x, torch.ones_like(x)),
    ),
}


@pytest.mark.parametrize("name", FAITHFUL)
def test_gives_the_numbers_of_torch(name):
    model, graph = lowered(lambda m, x: torch.cat([y.flatten(2) for y in FAITHFUL[name](m, x)], -1))
    positions = torch.arange(len(TOKENS))
    wanted = model(torch.tensor([TOKENS]), positions[None], positions)[0]
    assert_close(evaluate(graph, model.state_dict()), wanted)
    assert {node.dtype for node in graph.nodes()} == {"float32", "int32"}


def test_a_chain_of_views_is_one_take_that_knows_its_module():
    _, graph = lowered(lambda m, x: heads(x).transpose(2, 3).flatten(2)[..., 2:].flip(2).exp())
    assert op_names(graph) == ["lookup", "attention", "take", "exp", "lookup"]
    assert graph.outputs["logits"].inputs[0].module == graph.outputs["logits"].inputs[0].inputs[0].module == "block"


def fills_a_part(m, x):
    y = x.new_empty(x.shape)
    y[..., :11] = x[..., 1:]
    return y.exp()


def changes_the_base(m, x):
    y = x * 2
    view = heads(y)
    y.add_(1)
    return view.flatten(2)


def changes_an_alias(m, x):
    y = x * 2
    return y.detach().add_(1) * y


def changes_a_shape(m, x):
    y = torch.stack([x[..., :2], x[..., 2:4]], -1)
    row = y[:, :, 0]
    return y.transpose_(2, 3)[:, :, 0] + row


def writes_a_token(m, x):
    y = x * 2
    y[:, 0] = m.vector
    return y


def writes_to_out(m, x):
    y = x * 2
    view = heads(y)
    torch.clamp(x * 3, min=0, out=y)
    return view.flatten(2)


MIXES, UNKNOWN, COUNTS = "mixes tokens", "not an op that SOAR knows", "number of tokens"
REFUSED = {  # the block, the op, and the reason
    "cumsum": (lambda m, x: x.cumsum(1), "cumsum", UNKNOWN),
    "convolution": (
        lambda m, x: functional.conv1d(x.mT, m.matrix[..., None].repeat(1, 1, 3), padding=1).mT,
        "conv1d",
        UNKNOWN,
    ),
    "softmax over tokens": (lambda m, x: x.softmax(1), "softmax", "mixes tokens"),
    "roll": (lambda m, x: x.roll(SAMPLE_TOKENS, 1), "roll", UNKNOWN),
    "flip": (lambda m, x: x.flip(1), "flip", MIXES),
    "mean over tokens": (lambda m, x: x - x.mean(1, keepdim=True), "mean", MIXES),
    "mean of everything": (lambda m, x: x - x.mean(), "mean", MIXES),
    "the first token": (lambda m, x: x + x[:, :1], "slice", MIXES),
    "the last token": (lambda m, x: x + x[:, -1], "select", MIXES),
    "a shift": (lambda m, x: torch.cat([x[:, 1:], x[:, :1]], 1), "slice", MIXES),
    "scores": (lambda m, x: (x @ x.mT).softmax(-1) @ x, "matmul", "outside transformers' attention interface"),
    "torch's attention": (
        lambda m, x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        "scaled_dot_product_attention",
        "outside transformers' attention interface",
    ),
    "arange": (lambda m, x: x + torch.arange(x.shape[1], device=x.device)[:, None], "arange", COUNTS),
    "division by the length": (lambda m, x: x / x.shape[1], "div", COUNTS),
    "a base in place": (changes_the_base, "add_", "in place"),
    "an alias in place": (changes_an_alias, "add_", "in place"),
    "out": (writes_to_out, "clamp", "in place"),
    "a weight in place": (lambda m, x: x * m.vector.add_(1), "add_", "in place"),
    "a cast to integers": (lambda m, x: x.int().float(), "to", "rounds to torch.int32"),
    "a cast to FP8": (lambda m, x: x.to(torch.float8_e4m3fn).float(), "to", "rounds to torch.float8"),
    "a view of the bits": (lambda m, x: x.half().view(torch.bfloat16).float(), "view", "another type"),
    "products of integers": (lambda m, x: x * (m.positions * m.positions)[..., None], "mul", "torch.int64"),
    "alpha": (lambda m, x: torch.add(x, x, alpha=2), "add", "option"),
    "floor division": (lambda m, x: torch.div(x, 2, rounding_mode="floor"), "div", "option"),
    "noise": (lambda m, x: x + torch.rand(12, device=x.device), "rand", "random"),
    "dropout left on": (lambda m, x: functional.dropout(x, 0.5), "dropout", "random"),
    "softplus with a slope": (lambda m, x: functional.softplus(x, 2.0), "softplus", "option"),
    "two steps in float64": (lambda m, x: (x.double() + 2**30).flip(2) - 2**30, "sub", "float64"),
    "a number that needs float64": (lambda m, x: x * (x.double() > 0.1), "gt", "float64"),
    "a constant that needs float64": (lambda m, x: x * (m.table[0].double() / 3), "mul", "float64"),
    "a sum in float64": (lambda m, x: x.sum(2, keepdim=True, dtype=torch.float64), "sum", "float64"),
    "a rounded matrix": (lambda m, x: x @ m.matrix.half().float(), "to", "rounds a matrix"),
    "complex numbers": (lambda m, x: x * torch.cat([m.vector[:6], m.table[0, :6] * 1j]).abs(), "cat", "complex"),
    "a sum of nothing": (lambda m, x: x[..., :0].sum(2, keepdim=True), "sum", "empty"),
    "a buffer in place": (lambda m, x: x * torch.atleast_1d(m.table).mul_(2)[0], "mul_", "in place"),
    "the largest over tokens": (lambda m, x: x - x.max(1, keepdim=True).values, "max", MIXES),
    "a shape in place": (changes_a_shape, "transpose_", "in place"),
    "the best tokens": (lambda m, x: x * x.topk(1, 1)[0], "topk", MIXES),
    "the smallest": (lambda m, x: x.topk(2, largest=False)[0], "topk", "smallest"),
    "a gather of tokens": (lambda m, x: x.gather(1, x.topk(12)[1]), "gather", MIXES),
    "a gather by position": (lambda m, x: x.gather(2, m.positions[..., None]), "gather", "straight from topk"),
    "a gather beyond the end": (lambda m, x: x[..., :11].gather(2, x.topk(2)[1]), "gather", "11 places .* among 12"),
    "a scatter beyond the end": (lambda m, x: x[..., :11].scatter(2, x.topk(2)[1], 1), "scatter", "11 places"),
    "a row beyond the end": (lambda m, x: m.gains[x.argmax(2)], "index", "3 places"),
    "an element beyond the end": (lambda m, x: m.vector[:5][x.argmax(2)], "index", "5 places"),
    "an expert beyond the end": (
        lambda m, x: indexed_linear(x[0, :, None, :4], m.experts, x[0].repeat(1, 2).topk(2)[1], False)[None, :, 0],
        "indexed_linear",
        "12 places .* among 24",
    ),
    "arithmetic on ids": (lambda m, x: x.gather(2, x.topk(2)[1] + 1), "gather", "straight from topk"),
    "two writes to a place": (lambda m, x: x.scatter(2, x.topk(6)[1].repeat(1, 1, 2), x), "scatter", "two values"),
    "an id replaced by no row": (
        lambda m, x: x + m.matrix[m.positions.masked_fill(m.positions == 2, 12)],
        "index",
        "row",
    ),
    "a write to the first token": (writes_a_token, "(slice|select)", MIXES),
    "a write by a mask of tokens": (lambda m, x: x.index_put([m.positions > 2], m.vector), "index_put", "places"),
    "tokens after tokens": (lambda m, x: torch.cat([x, x], 1).view(1, -1, 24), "cat", MIXES),
    "a matmul of heads as tokens": (lambda m, x: (x.reshape(-1, 4) @ m.gains.T).view(1, -1, 9), "matmul", "parts of a"),
    "a split at the first token": (lambda m, x: torch.cat(x.tensor_split([1], 1), 1), "tensor_split", MIXES),
    "an odd power": (lambda m, x: x**1.5, "pow", "power"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_with_the_module_and_the_reason(name):
    function, op, reason = REFUSED[name]
    with pytest.raises(SoarError, match=rf"Cannot compile {op}\.\w+ in block: it .*{reason}"):
        lowered(function)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda m, x: x + m.table[: x.shape[1]], id="a table sliced by the length"),
        pytest.param(lambda m, x: x + m.table[x.shape[1]], id="a row chosen by the length"),
        pytest.param(lambda m, x: x * 2 if x.shape[1] > 4096 else x, id="a branch on the length"),
        pytest.param(lambda m, x: torch.cat([part.flip(2) for part in x.split(64, 1)], 1), id="chunks"),
        pytest.param(lambda m, x: x.reshape(1, 12, -1).mT, id="a view across tokens"),
    ],
)
def test_nothing_may_depend_on_the_number_of_tokens(function, caplog):
    with pytest.raises(SoarError, match=f"{COUNTS}|{MIXES}"):
        lowered(function)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("node", "move"),
    [
        pytest.param(hidden(12), lambda labels: labels.reshape(12, -1).T, id="an activation read across tokens"),
        pytest.param(weight("w", 36), lambda labels: torch.arange(36).view(-1, 12), id="a constant for each token"),
    ],
)
def test_labels_catch_what_export_lets_through(node, move):
    labels = View.of(node, (SAMPLE_TOKENS, node.width), 0).labels
    assert View.checked(node, labels, 0).materialise() is node
    with pytest.raises(Unsupported):
        View.checked(node, move(labels), 0)


def test_a_tensor_that_is_only_partly_filled_in_is_refused():
    with pytest.raises(SoarError, match="Cannot compile block: it reads a tensor that may not have been filled in"):
        lowered(fills_a_part)


def test_a_branch_on_values_is_refused_with_its_place(capsys):
    with pytest.raises(SoarError, match=r"one graph: TorchDynamo reports .* at test_lowering.py:\d+"):
        lowered(lambda m, x: x if x.sum() > 0 else -x)
    assert not capsys.readouterr().err.strip()


def test_a_buffer_with_no_value_is_refused_only_if_it_is_used():
    assert lowered(lambda m, x: (m.table.exp(), x)[1], buffers=False)[1].outputs["logits"].width == 12
    with pytest.raises(SoarError, match=r"block\.table: it is a tensor that no checkpoint holds"):
        lowered(lambda m, x: x * m.table[0], buffers=False)


def test_a_buffer_that_tokens_look_up_is_stored_as_a_weight():
    model, graph = lowered(lambda m, x: x * m.table.float()[m.positions])
    positions = torch.arange(len(TOKENS))
    wanted = model(torch.tensor([TOKENS]), positions[None], positions)[0]
    assert_close(evaluate(graph, model.state_dict() | {"block.table": model.block.table}), wanted)


def test_the_kernels_of_each_function_agree_with_torch(tmp_path):
    _, graph = lowered(lambda m, x: torch.cat(each_function(m, x), -1))
    wanted = evaluate(graph)
    for got in interpret(pipeline.optimise(graph), tmp_path):
        assert_close(got, wanted[: len(got)])


def test_a_tensor_written_in_the_code_is_a_constant():
    _, graph = lowered(lambda m, x: x * torch.tensor(2.5))
    assert [node.attrs["values"] for node in graph.nodes() if node.op == "constant"] == [(2.5,)]
