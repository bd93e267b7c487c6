"""Runs every bucket of an artifact on forced tokens, and compares its logits with transformers'."""

import copy
import random
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import torch

from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps

GATE = 1.25  # the error allowed in 16 bits, as a multiple of transformers' own
SHORT = 256  # tokens


def poison_pool(runner):
    """Fills the KV pool and the state slots with NaN, in any float format."""
    for name, (address, nbytes) in runner.buffers.items():
        if name.startswith(("kv:", "state:")):
            runner.device.upload(address, np.full(nbytes, 0xFF, np.uint8))
    runner.synchronise()


class Sweep:
    """Sequences only ever advance, and the pool starts as NaN, so a bucket that fails to write KV cannot go unseen."""

    def __init__(self, llm, length, least_rows=1, text=None, poison=True, seed=0):
        self.runner, self.length, self.least_rows = llm.engine.backend, length, least_rows
        self.rng, self.vocab, self.text = random.Random(seed), llm.engine.vocab_size, text
        self.synthetic = SyntheticSteps(self.runner)
        self.columns = np.arange(self.vocab - 1, -1, -(1 + self.vocab // 8000 | 1))  # a sample of a large vocabulary
        self.rows = defaultdict(list)  # for each bucket: (sequence, position, logits)
        if poison:
            poison_pool(self.runner)

    def new(self, length):
        if self.text is None:
            return self.synthetic.sequence(self.rng.choices(range(self.vocab), k=length))
        start = self.rng.randrange(len(self.text))
        return self.synthetic.sequence([self.text[(start + i) % len(self.text)] for i in range(length)])

    def step(self, stage, counts, label=None):
        """Advances each sequence by its count, in a program of `stage`, with logits for as many rows as fit."""
        batch, spare = [], self.runner.head_rows - len(counts)
        for sequence, count in counts.items():
            start = sequence.computed
            stop = sequence.computed = start + count
            extra = min(count - 1, spare // 2)
            spare -= extra
            scored = range(stop - extra, min(stop + 1, sequence.prompt_length))  # as if prompt logprobs were wanted
            batch.append(Chunk(sequence, start, stop, False, scored))
        with patch.object(self.runner, "body", lambda step: self.runner.launcher.fitting(stage, step.tokens)):
            samples = self.synthetic.run(batch).samples
        if label:
            for (sequence, position), row in zip(samples, self.runner.logits(len(samples)), strict=True):
                self.rows[label].append((sequence, position - 1, row[self.columns]))

    def every_bucket(self):
        programs = [each for each in self.runner.plan.programs if each.stage in ("decode", "split", "mixed")]
        short_steps = sum(2 + self.least_rows // each.rows for each in programs)
        shorts = [self.new(min(short_steps + 82, self.length)) for _ in range(self.runner.head_rows)]
        longs = [self.new(self.length)]
        for sequence in shorts:  # the first has an empty context
            if sequence is not shorts[0]:
                self.step("mixed", {sequence: self.rng.randint(1, min(80, self.runner.plan.max_rows("mixed")))})
        smaller = defaultdict(int)
        for program in sorted(programs, key=lambda each: each.stage != "mixed"):
            label, sizes = (program.stage, program.rows), [program.rows, smaller[program.stage] + 1]
            smaller[program.stage] = program.rows
            while sizes or len(self.rows[label]) < self.least_rows:
                rows = sizes.pop() if sizes else program.rows
                self.step(program.stage, self._counts(program.stage, rows, shorts, longs), label)
        return self

    def _counts(self, stage, rows, shorts, longs):
        open_longs = [each for each in longs if each.computed < self.length - 1]
        open_shorts = [each for each in shorts if each.computed < len(each.tokens) - 1]
        if stage != "mixed":
            far = (
                self.rng.sample(open_longs, min(len(open_longs), 1 + rows // 4)) if stage == "split" or rows > 1 else []
            )
            return dict.fromkeys((far + self.rng.sample(open_shorts, len(open_shorts)))[:rows], 1)
        counts = dict.fromkeys(self.rng.sample(open_shorts, min(rows // 4, len(shorts) // 4, 5)), 1)
        room = self.length - self.length // 8  # the rest is for decoding
        while left := rows - sum(counts.values()):
            sequence = next((each for each in longs if each.computed < room and each not in counts), None)
            if sequence is None:
                longs.append(sequence := self.new(self.length))
            counts[sequence] = min(left, room - sequence.computed, self.rng.randint(max(rows // 3, 1), rows))
        return counts

    def reference(self, model, together=1):
        """Transformers' logits for the same rows, by bucket. It takes so many short sequences `together`, padded."""
        wanted = defaultdict(set)
        for sequence, position, _ in (row for rows in self.rows.values() for row in rows):
            wanted[sequence].add(position)
        shorts = [each for each in wanted if max(wanted[each]) < SHORT]
        batches = [shorts[first : first + together] for first in range(0, len(shorts), together)]
        found = {}
        for batch in batches + [[each] for each in wanted if each not in shorts]:
            positions = sorted(set().union(*(wanted[each] for each in batch)))
            length, keep = positions[-1] + 1, torch.tensor(positions, device=model.device)
            ids = torch.tensor([(each.tokens + [0] * length)[:length] for each in batch], device=model.device)
            with torch.no_grad():
                logits = model(ids, logits_to_keep=keep, use_cache=False).logits[..., self.columns].float().cpu()
            for sequence, rows in zip(batch, logits.numpy(), strict=True):
                found |= {(sequence, each): rows[positions.index(each)].copy() for each in wanted[sequence]}
        return {label: np.stack([found[row[:2]] for row in rows]) for label, rows in self.rows.items()}

    def logits(self):
        return {label: np.stack([row[2] for row in rows]) for label, rows in self.rows.items()}

    def errors(self, model):
        """The relative error in each bucket, against a float32 model."""
        return relative_errors(self.logits(), self.reference(model))

    def ratios(self, model, dtype=torch.bfloat16, peer=None):
        """In each bucket, SOAR's error over that of transformers in the same dtype, or of a `peer` that rounds more."""
        exact = self.reference(model)
        ours, theirs = (
            relative_errors(each, exact) for each in (self.logits(), self.reference(narrowed(peer or model, dtype)))
        )
        return {label: ours[label] / theirs[label] for label in ours}

    def routed_ratios(self, model, dtype=torch.bfloat16, peer=None):
        """The same for a model with experts, in which a near tie sends a few rows to another expert.

        Those rows are judged pooled over all buckets, and each bucket by its median row.
        """
        exact = self.reference(model, together=16)  # transformers' loop over experts waits for the GPU at each
        ours, theirs = (
            {label: np.linalg.norm(got[label] - rows, axis=1) for label, rows in exact.items()}
            for got in (self.logits(), self.reference(narrowed(peer or model, dtype), together=16))
        )
        pooled = [np.linalg.norm(np.concatenate(list(errors.values()))) for errors in (ours, theirs)]
        medians = {label: float(np.median(ours[label]) / np.median(theirs[label])) for label in exact}
        return medians | {"pooled": float(pooled[0] / pooled[1])}


def relative_errors(got, exact):
    return {label: float(np.linalg.norm(got[label] - rows) / np.linalg.norm(rows)) for label, rows in exact.items()}


def narrowed(model, dtype):
    """As `from_pretrained` gives it: rotary frequencies and other buffers stay in float32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def failing(values, limit):
    return {label: value for label, value in values.items() if not value <= limit}
