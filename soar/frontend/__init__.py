"""Captures a model or a function with TorchDynamo, and lowers it to the row graph."""
