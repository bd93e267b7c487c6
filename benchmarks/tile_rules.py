"""Measures how far the rules' tiles are from the best that `--tune` finds, with no table of tiles.

    python benchmarks/tile_rules.py benchmarks/configs/qwen2.5-7b --rows 1 8 128 1024

It tunes the model's first layers. For each size of step, it adds up what the best tiles save in each problem.
"""

import argparse
import json
import logging
import math
from collections import defaultdict
from dataclasses import replace

from soar import model_sources
from soar.dump import Dump
from soar.options import CompileOptions
from soar.targets import TARGETS
from soar.tuning import tuner


class Losses(logging.Handler):
    """Reads the tuner's log. By the step, it keeps the share of its time that each problem's rule loses."""

    def __init__(self) -> None:
        super().__init__()
        self.shares: dict[str, dict[str, float]] = defaultdict(dict)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.DEBUG:
            key, step, timings = json.loads(record.getMessage())
            seconds = [each for _, each in timings]
            self.shares[step][key] = 1 - min(seconds) / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 128, 1024], help="of the steps")
    args = parser.parse_args()
    local, losses = tuner.local_target(list(TARGETS.values())), Losses()
    few = tuple(rows for rows in sorted(args.rows) if rows <= local.decode_buckets[-1]) or (1,)
    target = replace(local, decode_buckets=few, mixed_buckets=(max(args.rows),))  # no table is for such a target
    model = model_sources.optimise(args.model, CompileOptions(random_weights=True, dtype="bfloat16"), Dump(None))
    tuner.logger.addHandler(losses)
    tuner.logger.setLevel(logging.DEBUG)
    list(tuner.find_winners(model.info, model.graph, target, deadline=math.inf))
    for step, shares in losses.shares.items():
        worst = max(shares, key=shares.__getitem__)
        print(f"{step:14}{sum(shares.values()):6.1%}, of which {shares[worst]:.1%} in {worst}")


if __name__ == "__main__":
    main()
