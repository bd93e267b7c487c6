"""What a model compiles to and what it needs, without weights or a GPU."""
