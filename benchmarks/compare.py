"""Runs the workloads of `soar bench` on SOAR and on its peers, each in a process of its own.

    python benchmarks/compare.py benchmarks/configs/llama-3.1-8b-fp8 --engine soar --engine vllm
    python benchmarks/compare.py HuggingFaceTB/SmolLM2-135M-Instruct --cpu --engine soar --engine transformers

On a GPU every engine gets random weights, so the model needs only its config. With --cpu they get the real ones, in
float32. Engines that are not installed are skipped.

vLLM's dummy weights lie within 0.001 of zero, so in FP8 98% of them are zero. A GPU that multiplies zeros draws less
power and keeps a higher clock. So vLLM then runs twice: with those weights, and with random codes like SOAR's.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from soar.formats.fp8 import RANDOM_DEVIATION
from soar.tools.bench import report
from soar.tools.bench.workloads import Generate, Workloads, through

WORKLOADS = ("decode", "latency", "sampling", "throughput", "long")
FP8_REACH = RANDOM_DEVIATION * 3**0.5

Runs = Iterator[tuple[str, Generate]]  # each state in which an engine is measured, and what its heading adds


def start_soar(args: argparse.Namespace) -> Runs:
    from soar import LLM, SamplingParams

    options: dict[str, Any] = {"backend": "cpu"} if args.cpu else {"load_format": "dummy", "dtype": "bfloat16"}
    yield "", through(LLM(args.artifact or args.model, enable_prefix_caching=False, **options), SamplingParams)


class RandomCodes:
    """A method for vLLM's workers."""

    def fill_fp8_codes(self: Any) -> int:
        """Returns the number of tensors that it has filled."""
        import torch

        tensors = [each for each in self.get_model().parameters() if each.dtype == torch.float8_e4m3fn]
        for each in tensors:
            each.data.copy_(torch.empty_like(each, dtype=torch.float16).uniform_(-FP8_REACH, FP8_REACH))
        return len(tensors)


def start_vllm(args: argparse.Namespace, **options: Any) -> Runs:
    from vllm import LLM, SamplingParams

    options |= {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True} | args.vllm_options
    llm = LLM(args.model, enable_prefix_caching=False, worker_extension_cls="compare.RandomCodes", **options)
    yield "", through(llm, SamplingParams)
    if any(llm.collective_rpc("fill_fp8_codes")):
        yield ", with random FP8 codes", through(llm, SamplingParams)


def start_sglang(args: argparse.Namespace) -> Runs:
    from sglang import Engine

    options = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True, "disable_radix_cache": True}
    engine = Engine(model_path=args.model, **options)

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, Any]) -> list[int]:
        params = [{"max_new_tokens": count, "ignore_eos": True} | sampling for count in counts]
        outputs = engine.generate(input_ids=prompts, sampling_params=params)
        return [output["meta_info"]["completion_tokens"] for output in outputs]

    yield "", generate


def start_transformers(args: argparse.Namespace, **options: Any) -> Runs:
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

    yield "", generate


ENGINES: dict[str, Callable[[argparse.Namespace], Runs]] = {
    "soar": start_soar,
    "vllm": start_vllm,
    "vllm-eager": partial(start_vllm, enforce_eager=True),
    "sglang": start_sglang,
    "transformers": start_transformers,
    "transformers-compiled": partial(start_transformers, cache_implementation="static"),
}


def measure(engine: str, args: argparse.Namespace) -> None:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(args.model).get_text_config()
    for state, generate in ENGINES[engine](args):
        workloads = Workloads(generate, config.vocab_size, config.max_position_embeddings, repeats=3)
        names = args.workload or WORKLOADS
        if args.cpu or engine.startswith("transformers"):
            workloads.batches, names = (1,), [name for name in names if name in ("decode", "latency")]
        print(f"\n{engine}{state}\n{report.HEADER}")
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
