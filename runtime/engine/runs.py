"""Describes a step to the layers that keep a state, which take each sequence's tokens as one run."""

from soar.runtime.artifact.state import Piece, Span
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.engine.scheduler import Chunk


def run_arrays(chunks: list[Chunk]) -> dict[str, list[int]]:
    """Returns the words of the device's arrays of runs, for chunks in the order of their rows."""
    decodes: list[int] = []
    prefills: list[int] = []
    pieces: list[int] = []
    offset = 0
    for chunk in chunks:
        sequence, start = chunk.sequence, chunk.start
        count = chunk.stop - start
        if count == 1:
            decodes += sequence.state_index, start, 1, offset
        else:
            for page in range(start // PAGE_TOKENS, pages_for(chunk.stop)):
                pieces += len(prefills) // len(Span), page
            prefills += sequence.state_index, start, count, offset
        offset += count
    return {
        "decode_runs": decodes,
        "decode_runs_count": [len(decodes) // len(Span)],
        "prefill_runs": prefills,
        "prefill_runs_count": [len(prefills) // len(Span)],
        "prefill_pieces": pieces,
        "prefill_pieces_count": [len(pieces) // len(Piece)],
    }
