"""Checkpoints that are published in a quantised form.

Each scheme has a file that reads its config into a `Scheme`, which gives each module a `Layout`. A layout turns a
matrix's tensors into the plain parts of a weight format, and rounds nothing. Activations always stay in 16 bits.
"""
