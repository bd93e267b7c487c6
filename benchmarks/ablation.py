"""Measures what each technique is worth, by switching it off. It needs a GPU, and only the model's config.

python benchmarks/ablation.py benchmarks/configs/llama-3.2-1b
"""

import sys
import tempfile
from typing import Any

import soar
from soar.tools.bench.workloads import Workloads, through

VARIANTS: dict[str, tuple[list[str], dict[str, Any]]] = {  # passes to disable, and arguments of LLM
    "everything on": ([], {}),
    "no fusion": (["merge_projections", "interleave_weights", "fuse_norms", "fuse_epilogues", "fuse_pointwise"], {}),
    "no CUDA graphs": ([], {"enforce_eager": True}),
    "no PDL": (["overlap_launches"], {}),
    "no tuning": (["use_tuned_tiles"], {}),
}


def main(model: str) -> None:
    for name, (disabled, options) in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            artifact = soar.compile(model, f"{folder}/artifact", random_weights=True, disable_pass=disabled)
            llm = soar.LLM(artifact, backend="cuda", enable_prefix_caching=False, **options)
            workloads = Workloads(through(llm, soar.SamplingParams), llm.engine.vocab_size, llm.engine.max_length, 3)
            workloads.batches = (1, 32, 128)
            results = [*workloads.decode(), next(workloads.latency())]
            print(f"{name:16}", *(f"{each.name}: {each.percentile(50):6.2f} ms " for each in results), flush=True)
            llm.close()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
