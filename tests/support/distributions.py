"""What transformers would sample from, and whether samples fit it."""

import math

import numpy as np
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from soar.runtime.artifact.state import VOCAB_CHUNK


def distribution(row, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """By transformers' warpers, in vLLM's order."""
    scores = torch.as_tensor(row).double()[None]
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or len(row)),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(0).numpy()


def fits(drawn, probabilities):
    """A chi-squared test at four standard deviations. Rare tokens are counted together, a chunk at a time."""
    counts, expected = np.bincount(drawn.ravel(), minlength=len(probabilities)), probabilities * drawn.size
    if counts[expected == 0].any():
        return False
    ids = np.arange(len(counts))
    bins = np.where(expected >= 8, ids, len(ids) + ids // VOCAB_CHUNK)
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    counts, expected = counts[expected > 0], expected[expected > 0]
    return ((counts - expected) ** 2 / expected).sum() < len(counts) + 4 * math.sqrt(2 * len(counts))
