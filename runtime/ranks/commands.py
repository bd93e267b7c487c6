"""What rank 0 tells the workers: a command, and after FORWARD the step, as plain numbers."""

from datetime import timedelta
from typing import Any

import numpy as np

from soar.runtime.backends.interface import HeadInput, RoundInput, StepInput

FORWARD, SAMPLE, CHECK, STOP = "forward", "sample", "check", "stop"
PATIENCE = timedelta(minutes=10)  # with a rank that hangs or loads slowly. One that dies is noticed at once.
CHECK_SECONDS = 1  # how often idle ranks make sure that all are alive


def encode_step(step: StepInput) -> list[Any]:
    heads = [[head.rows, None if head.message is None else head.message.tolist()] for head in step.heads]
    sizes = step.tokens, step.has_prefill, step.longest_decode
    return [step.buffer_set, step.message.tolist(), sizes, heads, step.round]


def decode_step(data: list[Any]) -> StepInput:
    """Returns a worker's form of a step, which samples nothing."""
    buffer_set, message, (tokens, has_prefill, longest_decode), heads, own_round = data
    heads = [HeadInput(rows, (), None if own is None else np.array(own, np.int32)) for rows, own in heads]
    step = StepInput(buffer_set, np.array(message, np.int32), tokens, has_prefill, longest_decode, heads, samples=0)
    return step._replace(round=own_round and RoundInput(*own_round))
