"""Text in and out: the tokenizer, chat templates and streamed replies."""
