"""Models whose results rest on the exceptions of the 12-bit format."""

import copy

import torch


def with_large_exceptions(model, share):
    """In bfloat16's values. In some rows, all but eight weights become so small that those eight have no code."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():  # which gives a tied one only once
        weight.data = weight.data.bfloat16().float()
        if weight.ndim == 2:
            is_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            matrix = weight.data.T if is_transposed else weight.data
            rows = (torch.rand(len(matrix), generator=generator) < share).nonzero()[:, 0]
            kept = torch.rand(len(rows), matrix.shape[1], generator=generator).topk(8).indices
            factors = torch.full((len(rows), matrix.shape[1]), 2.0**-30).scatter(1, kept, 4.0)
            matrix[rows] *= factors.to(matrix.device)
    return model
