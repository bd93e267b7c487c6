"""Records every emitted kernel and launch plan over families, formats and targets, as text.

A refactor must leave the record as it was, and a change to codegen can be read in its diff:

    python -m scripts.record_kernels build/before
    python -m scripts.record_kernels build/after && diff -r build/before build/after

It needs no GPU and no weights, and builds no cubins. More arguments keep only the cases whose names contain one.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from scripts.tiny_configs import tiny_config
from soar import model_sources, pipeline
from soar.codegen.source import Source
from soar.export import weights
from soar.formats.fp8 import Fp8
from soar.frontend.adapter import CausalLM
from soar.options import CompileOptions
from soar.passes.published_weights import Reading
from soar.planning.bucket_shapes import bucket_shapes
from soar.planning.language_model import engine_harness
from soar.planning.plan_memory import sources_of
from soar.planning.select_kernels import select_kernels
from soar.planning.tile_tables import entry
from soar.runtime.artifact.plan import Plan
from soar.runtime.graph import Graph
from soar.targets import TARGETS, Target
from soar.tuning.trials import contests

CONFIGS = Path(__file__).parents[1] / "benchmarks" / "configs"
TINY_FAMILIES = ("gpt2", "gpt_neox", "olmo2", "cohere", "phi", "granite", "starcoder2", "stablelm", "glm4")
FP8_BLOCK = 128  # the rows and columns that share a scale in the cases of block FP8


class Case(NamedTuple):
    model: str  # a folder of benchmarks/configs, or a model type
    targets: tuple[str, ...] = ("sm90",)
    dtype: str = "bfloat16"
    weight_format: str = "auto"  # or fp8-block, as in a published checkpoint
    kv_cache_dtype: str = "auto"
    ranks: int = 1
    deterministic: bool = False
    tuned: bool = False  # whether the kernels that --tune would try are recorded too

    @property
    def name(self) -> str:
        changed = {field: value for field, value in self._asdict().items() if value != self._field_defaults.get(field)}
        shown = (f"{field}={value}" for field, value in changed.items() if field not in ("model", "targets"))
        return ",".join([self.model, *shown])


def cases() -> Iterator[Case]:
    yield Case("llama-3.1-8b", tuple(TARGETS), tuned=True)
    yield from (Case(name, ("sm90", "sm86")) for name in ("qwen3-0.6b", "qwen2.5-7b", "gemma-3-1b", "phi-3-mini-4k"))
    yield from (Case(family, ("sm90", "cpu")) for family in TINY_FAMILIES)
    yield Case("gpt2", ("sm80", "cpu"), "float32")
    yield Case("llama-3.1-8b", deterministic=True)
    yield Case("llama-3.1-8b", ranks=2)
    yield Case("llama-3.1-8b", ("sm90", "sm89"), kv_cache_dtype="fp8", tuned=True)
    yield Case("gemma-2-2b", ("sm90", "cpu"), kv_cache_dtype="fp8")
    yield Case("qwen3-0.6b", dtype="float16")
    for weight_format in "fp8", "fp8-block", "exact12":
        yield Case("llama-3.1-8b", ("sm90", "sm89", "cpu"), weight_format=weight_format, tuned=True)
        yield Case("llama-3.1-8b", weight_format=weight_format, deterministic=True)
        yield Case("gemma-2-2b", weight_format=weight_format)  # its matmuls take float32
    for weight_format in "fp8", "exact12":
        yield Case("gpt2", ("sm90", "cpu"), weight_format=weight_format)
    yield Case("qwen3-0.6b", dtype="float16", weight_format="fp8", ranks=2)
    yield Case("gpt2", ("sm90", "cpu"), "float32", "fp8")


def read_config(model: str) -> PreTrainedConfig:
    if not (CONFIGS / model).is_dir():
        return tiny_config(model)
    config = AutoConfig.from_pretrained(CONFIGS / model)
    config.num_hidden_layers = 2
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], "full_attention"]
    return config


def optimised_graph(case: Case) -> Graph:
    graph = model_sources.captured_graph(CausalLM(read_config(case.model), case.dtype), case.dtype)
    published = {}
    if case.weight_format == "fp8-block":
        matrices = (node for node in graph.nodes() if node.op == "weight" and "_proj" in node.attrs["name"])
        published = {Reading.of(node): Fp8(FP8_BLOCK) for node in matrices}
    weight_format = model_sources.weight_format("auto" if published else case.weight_format, case.dtype, published)
    options = CompileOptions(kv_cache_dtype=case.kv_cache_dtype, tensor_parallel_size=case.ranks)
    return pipeline.optimise(graph, options, weights=pipeline.Weights({}, published, weight_format))


def plan_lines(plan: Plan) -> Iterator[str]:
    yield from (
        f"{name}: {getattr(plan, name)}" for name in ("overlaps", "span_tokens", "helpers", "buffers", "tables")
    )
    yield from (f"{key}: {each.parameters} {each.warps} {each.stages}" for key, each in sorted(plan.kernels.items()))
    for program in plan.programs:
        yield f"{program.stage} rows={program.rows} min_context={program.min_context}"
        yield from (f"  {json.dumps(launch)}" for launch in program.launches)


def tuner_lines(graph: Graph, target: Target, sources: list[Source]) -> Iterator[str]:
    """Each candidate's tiles and kernels. It adds those kernels to `sources`."""
    target = replace(target, decode_buckets=(1, 16, 64, 160), mixed_buckets=(384, 2048))
    buckets = select_kernels(bucket_shapes(graph, engine_harness(graph, target)), target)
    for contest in contests(buckets, target, 1 << 16):
        yield contest.problem.key
        shared = set.intersection(*({call.source for call in each.calls} for each in contest.entries.values()))
        for tiles, bucket in contest.entries.items():
            own = [source for source in sources_of([bucket], {}) if source not in shared]
            sources += own
            yield f"  {entry(tiles)} {[source.key for source in own]}"


def record(case: Case, folder: Path) -> None:
    graph = optimised_graph(case)
    random = weights.random_weights(graph)
    texts = {"weights": [f"{name}: {tuple(weight)}" for name, weight in sorted(random.items())]}
    harness = partial(engine_harness, random_dtypes={weight.dtype for weight in random.values()})
    sources: list[Source] = []
    for name in case.targets:
        target = replace(TARGETS[name], deterministic=case.deterministic)
        executable = pipeline.plan(graph, target, harness)
        texts[name] = list(plan_lines(executable.plan))
        sources += executable.sources
    if case.tuned:
        texts["tuner"] = list(tuner_lines(graph, TARGETS["sm90"], sources))
    for name, lines in texts.items():
        (folder / "plans" / f"{case.name}.{name}.txt").write_text("\n".join(lines) + "\n")
    for source in set(sources):
        (folder / "kernels" / f"{source.key}.py").write_text(source.text)


def main(output: str, *wanted: str) -> None:
    for part in "plans", "kernels":
        Path(output, part).mkdir(parents=True)
    for case in cases():
        if not wanted or any(each in case.name for each in wanted):
            print(case.name, flush=True)
            record(case, Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
