"""Reads a model's reply as it grows, and splits it into reasoning, content and tool calls."""
