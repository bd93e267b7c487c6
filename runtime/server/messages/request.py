"""The bodies of /v1/messages."""

from soar.runtime.server.translation import TranslatedRequest


class CountTokensRequest(TranslatedRequest):
    """The body of /v1/messages/count_tokens."""


class MessagesRequest(CountTokensRequest):
    """The body of /v1/messages."""
