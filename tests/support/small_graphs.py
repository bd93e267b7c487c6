"""Graphs built by hand, and two ways to run them: through the references, and through the emitted kernels."""

import zlib

import numpy as np
import torch
from safetensors.torch import save_file

from soar import LLM, SamplingParams, ops, pipeline
from soar.export.weights import write_weights
from soar.export.writer import Compiled, write_artifact
from soar.models.checkpoint import read_checkpoint
from soar.options import CompileOptions
from soar.passes.analysis.fusion import Fusion
from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import Report
from soar.planning.executable import build
from soar.runtime.artifact.reader import WEIGHTS, ModelInfo
from soar.runtime.cache.spec import cache_specs
from soar.runtime.graph import LOGITS, Graph, Node, in_order, reference
from soar.targets import TARGETS
from tests.support.families import logits, random_prompts

TOKENS = [3, 1, 4, 1, 5, 0, 2, 6, 5]
WIDTH = 16


def weight(name, *shape, dtype="float32"):
    return ops.weight(name, shape, dtype)


def hidden(width=WIDTH, name="embedding"):
    return ops.lookup(weight(name, 8, width), ops.step_input("tokens"))


def project(x, name, width=WIDTH, dtype="float32"):
    return ops.linear(x, weight(name, width, x.width, dtype=dtype))


def f(function, *operands):
    return ops.pointwise(function, [x if isinstance(x, Node) else ops.constant(x) for x in operands], "float32")


def gained(x, name="gain"):
    return f("mul", x, weight(name, x.width))


def norm(x, group=None, centred=False):
    return ops.norm(x, group or x.width, 1e-3, centred)


def angles(count):
    """Cosines and sines."""
    turns = f("mul", ops.step_input("positions"), 0.7 ** np.arange(count))
    return f("cos", turns), f("sin", turns)


def turn(x, head_size=8):
    return ops.rotary(x, ops.concat(angles(head_size // 2)), head_size, "float32")


def attend(q, k, v, head_size=8):
    return ops.attention(q, k, v, head_size, 0.5, None, None, "float32")


def pick(x):
    return ops.lookup(x, ops.step_input("logit_rows"))


def graph_of(output):
    return Graph({LOGITS: output})


def optimised(graph, disabled=()):
    return pipeline.optimise(graph, CompileOptions(disable_pass=disabled))


def checkpoint(graph):
    """Random weights that depend only on their names."""
    roots = graph.recipes.values() if isinstance(graph, PackedGraph) else graph.outputs.values()
    tensors = {}
    for node in (node for node in in_order(roots) if node.op == "weight"):
        noise = torch.randn(
            node.shape, generator=torch.Generator().manual_seed(zlib.crc32(node.attrs["name"].encode()))
        )
        tensors[node.attrs["name"]] = (1 + 0.3 * noise if noise.ndim == 1 else noise / 3).bfloat16().float()
    return tensors


def evaluate(graph, tensors=None, tokens=TOKENS):
    """The output for one sequence, at any stage of compilation."""
    tensors = checkpoint(graph) if tensors is None else tensors
    if isinstance(graph, PackedGraph):
        tensors = {name: reference.static_value(recipe, tensors) for name, recipe in graph.recipes.items()}
    inputs = dict.fromkeys(graph.inputs(), torch.arange(len(tokens)))
    inputs["tokens"] = torch.tensor(tokens)
    return reference.run(graph, inputs, tensors, reference.WholeSequences([len(tokens)]))[LOGITS]


def assert_close(got, wanted):
    assert wanted.isfinite().all()
    torch.testing.assert_close(torch.as_tensor(got), wanted, atol=1e-4, rtol=1e-4)


def after(output, *passes):
    """The graph after these passes, and the last one's report. Each must leave the numbers as they were."""
    graph = graph_of(output)
    wanted = evaluate(graph)
    for each in passes:
        report = Report()
        graph = each(graph, report)
        assert_close(evaluate(graph), wanted)
    return graph, report


def op_names(graph):
    return [node.op for node in graph.nodes() if node.inputs and not node.is_static]


def kernels(graph):
    return [" ".join(node.op for node in kernel) for kernel in Fusion(graph).kernels()]


def reasons(report, rule):
    return " ".join(reason for (name, _), reason in report.declined.items() if name == rule)


def as_model(block):
    """The block, behind the least that the runtime needs of a model."""
    x = hidden()
    return graph_of(pick(block(attend(x, hidden(name="keys"), x))))


def interpret(graph, folder, target=TARGETS["cpu"]):
    """The output of an optimised graph from its emitted kernels: for all of TOKENS at once, and for the first alone."""
    source, artifact = folder / "source", folder / "artifact"
    source.mkdir(), artifact.mkdir()
    save_file(checkpoint(graph), source / "model.safetensors")
    write_weights(artifact / WEIGHTS, graph.recipes, read_checkpoint(source))
    (artifact / "generation.json").write_text('{"eos_token_ids": [], "sampling": {}}')
    info = ModelInfo("small", "float32", graph.outputs[LOGITS].width, 64, 0, cache_specs(graph))
    executable = build(pipeline.plan(graph, target), target)
    write_artifact(artifact, Compiled(info, graph, [executable], {}), {"disabled_passes": []})
    backend = "cuda" if target.capability else "interpreter"
    llm = LLM(artifact, backend=backend, max_num_seqs=2, max_num_batched_tokens=16, kv_cache_tokens=256)
    results = []
    for prompt in TOKENS, TOKENS[:1]:
        llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0), use_tqdm=False)
        results.append(llm.engine.backend.logits(len(prompt)).copy())
    return results


def assert_kernels_agree(block, folder, disabled=()):
    """Compiles the block, and checks its kernels against the references of the graph as it was built."""
    graph = as_model(block)
    wanted = evaluate(graph)
    graph = optimised(graph, disabled)
    assert_close(evaluate(graph), wanted)
    for got in interpret(graph, folder):
        assert_close(got, wanted[: len(got)])


def assert_generates_like(model, artifact, backend, lengths=(13, 2)):
    """Prefill, then decode: the logprob of every prompt token and every greedy one is transformers' own."""
    llm = LLM(artifact, backend=backend, max_num_seqs=4, kv_cache_tokens=512)
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for out in llm.generate(random_prompts(lengths), params, use_tqdm=False):
        reply, start = out.outputs[0], len(out.prompt_token_ids)
        tokens, entries = out.prompt_token_ids + reply.token_ids, out.prompt_logprobs + reply.logprobs
        wanted = logits(model, tokens[:-1]).log_softmax(1)
        got = [entry[token].logprob for token, entry in zip(tokens[1:], entries[1:], strict=True)]
        assert_close(got, wanted[range(len(wanted)), tokens[1:]])
        assert reply.token_ids == wanted[start - 1 :].argmax(1).tolist()
