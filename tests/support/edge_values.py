"""Own modules that meet infinities, NaN, late positions and roundings, with eager torch as their oracle."""

import torch
from torch import inf, nan, nn
from torch.nn import functional

import soar
from soar import LLM, SamplingParams

EDGES = torch.tensor([-inf, inf, nan, 0, -0.0, 1, -1, 0.1, -2.5, 3e38, -3e38, 1e-8, -30, 70_000, 257, 100])
TOKENS = list(range(16))


class Probe(nn.Module):
    """Its logits are the tensors that `function(self, x, edges, positions)` gives, side by side.

    `x` is noise [T, 16], `edges` has EDGES in another order for each token, and `positions` is [T, 1].
    """

    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.noise, self.edges = function, nn.Embedding(1024, 16), nn.Embedding(1024, 16)
        self.edges.weight.data[TOKENS] = torch.stack([EDGES.roll(token) for token in TOKENS])
        self.gain, self.linear = nn.Parameter(torch.randn(16)), nn.Linear(16, 16)
        self.unit = nn.Parameter(torch.eye(16) / 3)
        self.to(dtype).requires_grad_(False)
        self.limits, self.frequencies, self.doubles = EDGES, torch.rand(16), torch.rand(64, 16, dtype=torch.float64)

    def forward(self, tokens, positions):
        x = self.noise(tokens)
        results = self.function(self, x, self.edges(tokens), positions[:, None])
        heads = x[:, None].float()
        attended = soar.attention(heads, heads, heads, window=2**40)
        return torch.cat([each.float().flatten(1) for each in (*results, attended)], 1)


def infinities_and_nan(m, x, edges, positions):
    comparisons = torch.gt, torch.ge, torch.lt, torch.le
    return (
        *(compare(edges, other) for compare in comparisons for other in (-inf, inf, 0, m.limits)),
        *(edges.clamp(0, 1), x.sqrt().clamp(min=0), torch.min(edges, m.limits), torch.maximum(x, edges)),
        *(m.linear(x).clamp(min=m.limits), torch.where(edges >= -inf, edges, 7), 1 / (x * -0.0), 1 / (x * 0.0)),
        *(torch.expm1(x * 1e-8) * 1e8, functional.softplus(edges).log()),
    )


def other_dtypes(m, x, edges, positions):
    late = positions + 3000
    return (
        *(x.half(), edges.half(), edges.bfloat16(), m.gain.half() * x, x.half() * x.half() + 0.1, edges.half() >= 0.1),
        *(late.half() * x, (late * m.frequencies.half()).sin(), torch.cat([late, x.bfloat16()], 1)),
        *(
            x.sum(1, keepdim=True, dtype=torch.bfloat16),
            x.half().clone().add_(x),
            functional.linear(x.half(), m.unit.half()),
            x.half() @ m.unit.half().T,
            m.noise.weight.bfloat16()[positions[:, 0]],
            functional.embedding(positions[:, 0], m.noise.weight.half()),
        ),
        *(m.doubles[positions[:, 0]], x.double().exp(), x * (m.frequencies.double() / 3)[0]),
    )


def its_own_dtype(m, x, edges, positions):
    late, wide = positions + 3000, x.float() * 1.37
    return (
        *((late.to(x.dtype) * m.frequencies).sin(), (late * m.gain).sin(), (late * m.frequencies).to(x.dtype).cos()),
        *(late.float().to(x.dtype) - 3008, (x * 37).floor(), (wide - wide.to(x.dtype).float()) * 256),
        *(x.float() * 1.1 >= (x.float() * 1.1).to(x.dtype), (x.float() * 1e5).half()),
        functional.linear(late.float().expand(-1, 16), m.unit.float()),
    )


def positions_and_repeats(m, x, edges, positions):
    places, column = positions.float(), x[:, :1]
    return (
        *((places**4) ** 4, functional.gelu(places), m.linear(places.expand(-1, 16)), positions > 2.5),
        *((positions / 3).floor(), (positions + 1) / 7 >= 1, (6 / (places * places).sqrt()).floor()),
        *(column.expand(-1, 16).sum(1, keepdim=True), m.linear(functional.rms_norm(column, (1,), eps=0.5) * m.gain)),
    )


PROBES = {  # each with the dtype of its parameters
    infinities_and_nan: torch.float32,
    other_dtypes: torch.float32,
    its_own_dtype: torch.bfloat16,
    positions_and_repeats: torch.float32,
}


def assert_has_the_logits_of(module, artifact, backend):
    """With many rows, and with one."""
    wanted = module(torch.tensor(TOKENS), torch.arange(len(TOKENS)))
    llm = LLM(artifact, backend=backend, max_num_seqs=2, max_num_batched_tokens=16, kv_cache_tokens=256)
    for prompt in TOKENS, TOKENS[:1]:
        llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0), use_tqdm=False)
        got = torch.tensor(llm.engine.backend.logits(len(prompt)))
        torch.testing.assert_close(got, wanted[: len(prompt)], rtol=1e-4, atol=1e-4, equal_nan=True)


class AfterAMatmul(nn.Module):
    """Each function that only an own module needs, as the store hook of a matmul."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.linear, self.head = nn.Embedding(128, 128), nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, tokens, positions):
        y = self.linear(self.embedding(tokens)).float()
        y = torch.expm1(functional.softplus(y).clamp(0.1, 2)).half().float()
        y = y * (y.sqrt() / 3 > 0.001) * (y.bfloat16() >= -inf)
        heads = y.to(self.head.weight.dtype).unflatten(1, (2, 64))
        return self.head(soar.attention(heads, heads, heads).flatten(1))
