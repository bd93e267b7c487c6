"""The body of /v1/responses."""

from soar.runtime.server.translation import TranslatedRequest


class ResponsesRequest(TranslatedRequest):
    """The body of /v1/responses."""
