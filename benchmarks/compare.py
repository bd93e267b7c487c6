"""Runs the workloads of `soar bench` on SOAR and on its peers, each in a process of its own.

    python benchmarks/compare.py benchmarks/configs/llama-3.1-8b-fp8 --engine soar --engine vllm
    python benchmarks/compare.py HuggingFaceTB/SmolLM2-135M-Instruct --cpu --engine soar --engine transformers

On a GPU every engine gets random weights, so the model needs only its config. With --cpu they get the real ones, in
float32. Engines that are not installed are skipped.

`vllm` has its own dummy weights, which are mostly zeros once quantised. `vllm-random` has weights like SOAR's.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from soar.tools.bench import report
from soar.tools.bench.workloads import Generate, Workloads, through

WORKLOADS = ("decode", "latency", "sampling", "throughput", "long")


def start_soar(args: argparse.Namespace) -> Generate:
    from soar import LLM, SamplingParams

    options: dict[str, Any] = {"backend": "cpu"} if args.cpu else {"load_format": "dummy", "dtype": "bfloat16"}
    return through(LLM(args.artifact or args.model, enable_prefix_caching=False, **options), SamplingParams)


def start_vllm(args: argparse.Namespace, **options: Any) -> Generate:
    from vllm import LLM, SamplingParams

    options |= {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True} | args.vllm_options
    return through(LLM(args.model, enable_prefix_caching=False, **options), SamplingParams)


def start_sglang(args: argparse.Namespace) -> Generate:
    from sglang import Engine

    options = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True, "disable_radix_cache": True}
    engine = Engine(model_path=args.model, **options)

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, Any]) -> list[int]:
        params = [{"max_new_tokens": count, "ignore_eos": True} | sampling for count in counts]
        outputs = engine.generate(input_ids=prompts, sampling_params=params)
        return [output["meta_info"]["completion_tokens"] for output in outputs]

    return generate


def start_transformers(args: argparse.Namespace, **options: Any) -> Generate:
    """Starts transformers, which serves one batch of equal lengths, and so runs only `decode` and `latency`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if args.cpu:
        lm = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        with torch.device("cuda"):
            lm = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, Any]) -> list[int]:
        ids = torch.tensor(prompts, device=lm.device)
        settings = {"max_new_tokens": counts[0], "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        rows = lm.generate(ids, attention_mask=torch.ones_like(ids), **settings, **options).tolist()
        return [len(row) - ids.shape[1] for row in rows]

    return generate


ENGINES: dict[str, Callable[[argparse.Namespace], Generate]] = {
    "soar": start_soar,
    "vllm": start_vllm,
    "vllm-random": partial(start_vllm, worker_extension_cls="vllm_weights.Extension"),
    "vllm-eager": partial(start_vllm, enforce_eager=True),
    "sglang": start_sglang,
    "transformers": start_transformers,
    "transformers-compiled": partial(start_transformers, cache_implementation="static"),
}


def measure(engine: str, args: argparse.Namespace) -> None:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(args.model).get_text_config()
    workloads = Workloads(ENGINES[engine](args), config.vocab_size, config.max_position_embeddings, repeats=3)
    names = args.workload or WORKLOADS
    if args.cpu or engine.startswith("transformers"):
        workloads.batches, names = (1,), [name for name in names if name in ("decode", "latency")]
    print(f"\n{engine}\n{report.HEADER}")
    for name in names:
        for result in getattr(workloads, name)():
            print(report.row(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="may be repeated; by default all")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="may be repeated; by default all")
    parser.add_argument("--cpu", action="store_true", help="for SOAR and transformers")
    parser.add_argument("--artifact", help="the model, compiled with --random-weights; by default SOAR compiles it")
    parser.add_argument("--vllm-options", type=json.loads, default={}, help="more keywords for vLLM's LLM, as JSON")
    parser.add_argument("--child", choices=ENGINES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure(args.child, args)
        return
    failed = False
    for engine in args.engine or (["soar", "transformers"] if args.cpu else ENGINES):
        if find_spec(engine.partition("-")[0]) is None:
            print(f"\n{engine} is not installed", flush=True)
        else:
            failed |= subprocess.run([sys.executable, *sys.argv, "--child", engine]).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
