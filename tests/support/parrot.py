"""`soar`, on a backend that repeats each prompt. Like a GPU, it runs steps in the background, for a fixed time each.

A prompt may instead dictate replies, each between two SAY tokens. Each choice, and each END in the prompt, moves on
to the next of them.

python -m tests.support.parrot STEP_SECONDS serve ARTIFACT
"""

import ctypes
import sys
import time
from itertools import pairwise

import numpy as np

from soar import cli
from soar.runtime.artifact.state import FAILED, RESULT_WORDS, Result, Round, Setting
from soar.runtime.backends import round_reference
from soar.runtime.backends.interface import Backend
from soar.runtime.cache.spec import pages_for
from soar.runtime.engine import start as engine_start

# The first token of a prompt can ask for trouble.
CRASH, SPOIL, BLOCK = 253, 254, 255
END, SAY = 256, 257
BLOCK_SECONDS = 3
DRIVER_CALLS = 8


class Parrot(Backend):
    span_tokens, head_rows = 128, 256
    launcher = None

    def __init__(self, artifact, options, step_seconds):
        self.layout, self.pages = options.layout(artifact.model), pages_for(options.kv_cache_tokens or 1 << 19)
        self.masks = np.zeros((self.head_rows, -(-artifact.model.vocab_size // 32)), np.int32)  # it obeys none
        self._words = np.zeros(self.layout.words, np.int32)
        self._state = self.layout.arrays(self._words) | {"guesses": np.zeros((self.head_rows, RESULT_WORDS), np.int32)}
        self._step_seconds, self._busy_until = step_seconds, 0.0
        self._takes_dictation = artifact.model.vocab_size > SAY
        self._driver_call = ctypes.CDLL(None).usleep  # it releases the GIL

    def forward(self, step):
        for _ in range(DRIVER_CALLS):
            self._driver_call(1)
        self._words[step.message[:, 0]] = step.message[:, 1]

    def sample(self, step):
        tokens = []
        if step.round:
            self._state["round"][Round.FIRST_RESULT] = 0
            round_reference.look_up(self._state)
            round_reference.open_verify(self._state, has_states=False)
        for head in step.heads:
            if head.message is not None:
                self._words[head.message[:, 0]] = head.message[:, 1]
            samples = self._state["samples"][: head.rows].tolist()
            tokens += [self._token(*sample) for sample in samples]
        results = np.zeros((step.samples, RESULT_WORDS), np.int32)
        results[:, Result.TOKEN] = tokens
        if self.layout.max_draft and step.samples:  # only lookup and acceptance read a reply back
            self._state["history"][tuple(zip(*samples, strict=True))] = tokens
        if step.round:
            round_reference.accept(self._state | {"results": results})
        done = self._busy_until = max(self._busy_until, time.perf_counter()) + self._step_seconds
        return lambda: time.sleep(max(done - time.perf_counter(), 0)) or results

    def _token(self, index, position):
        history, settings = self._state["history"], self._state["settings"]
        first, length = history.item(index, 0), settings.item(index, Setting.PROMPT_TOKENS)
        if first == CRASH:
            raise RuntimeError("The device has fallen off the bus.")
        if first == BLOCK and position == length:
            time.sleep(BLOCK_SECONDS)
        choice = settings.item(index, Setting.CHOICE)
        if self._takes_dictation and (reply := dictated(history[index, :length].tolist(), choice)):
            return reply[(position - length) % len(reply)]
        return FAILED if first == SPOIL else history.item(index, position % length)

    def synchronise(self):
        pass

    def close(self):
        pass


def dictated(prompt, choice):
    marks = [index for index, token in enumerate(prompt) if token == SAY]
    replies = [[*prompt[start + 1 : end], END] for start, end in pairwise(marks)]
    return replies and replies[(choice + prompt.count(END)) % len(replies)]


def opener(step_seconds):
    return lambda name, artifact, options, phases: Parrot(artifact, options, step_seconds)


if __name__ == "__main__":
    engine_start.open_backend = opener(float(sys.argv.pop(1)))
    cli.main()
