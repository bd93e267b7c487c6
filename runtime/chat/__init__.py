"""What a chat asks of a model beyond its prompt: tools, reasoning, and the format in which it writes them."""
