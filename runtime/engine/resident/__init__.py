"""The resident loop: the device decodes by itself, and the host feeds and drains it."""
