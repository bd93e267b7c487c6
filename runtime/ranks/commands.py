"""What the leader tells the followers: a command, and after FORWARD the step, as plain numbers."""

from datetime import timedelta
from typing import Any

import numpy as np

from soar.runtime.engine.messages import Head, Work

FORWARD, SAMPLE, CHECK, STOP = "forward", "sample", "check", "stop"
PATIENCE = timedelta(minutes=10)  # with a rank that hangs or loads slowly. One that dies is noticed at once.
CHECK_SECONDS = 1  # how often idle ranks make sure that all are alive


def encode_work(work: Work) -> list[Any]:
    heads = [[head.rows, None if head.message is None else head.message.tolist()] for head in work.heads]
    return [work.turn, work.message.tolist(), work.tokens, work.has_chunks, work.longest, heads]


def decode_work(data: list[Any]) -> Work:
    """With no stage of sampling, and so no draws and no masks."""
    turn, message, tokens, has_chunks, longest, heads = data
    heads = [Head(rows, (), None if own is None else np.array(own, np.int32)) for rows, own in heads]
    return Work(turn, np.array(message, np.int32), tokens, has_chunks, longest, heads, [], [])
