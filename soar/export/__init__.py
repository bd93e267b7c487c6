"""Writes an artifact: its weights, kernels, plans and manifest."""
