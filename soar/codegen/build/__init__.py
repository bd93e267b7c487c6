"""Builds emitted kernels to cubins."""
