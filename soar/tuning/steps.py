"""Leaves on the device a step that is fit to be timed by replaying it."""

from soar.runtime.backends.interface import StepInput
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.state_spec import FOLD_TOKENS
from soar.runtime.engine.synthetic import StepShape, run_step

RING_TOKENS = FOLD_TOKENS // 2  # that a decoded token finds in its ring, about as on average
PREFILL_TOKENS = 2  # the fewest that store a checkpoint for certain


def run_usual_step(runner: ModelRunner, shape: StepShape) -> StepInput:
    """Runs a step. If it decodes from states, earlier steps first give each slot a checkpoint and a part-filled ring.

    A replay reads both. It never folds the ring, as one step in FOLD_TOKENS does.
    """
    vocab_size, base = runner.model.vocab_size, shape.context - RING_TOKENS
    prefill = shape._replace(tokens=PREFILL_TOKENS, context=base - PREFILL_TOKENS)
    if runner.model.states and shape.tokens == 1 and not shape.ragged and prefill.context >= 0 and prefill.fits(runner):
        for earlier in prefill, *(shape._replace(context=context) for context in range(base, shape.context)):
            run_step(runner, earlier, vocab_size)  # its sequences get the same slots each time
    return run_step(runner, shape, vocab_size)
