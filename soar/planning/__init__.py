"""Turns a fused graph into a launch plan for one target: buckets, kernels and memory."""
