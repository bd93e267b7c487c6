"""The stored format: the manifest, launch plans, weights and the layout of the state."""
