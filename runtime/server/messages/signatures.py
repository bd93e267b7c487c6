"""The signatures of thinking blocks. Clients return them unchanged, so one can carry a thought that is not shown."""

import base64

PLAIN_SIGNATURE = "soar"  # of a thought that is shown; some clients drop a block that has none
CARRIER = "soar:"


def signature_carrying(thought: str) -> str:
    """Returns a signature that holds a thought. It is encoded, and not encrypted."""
    return CARRIER + base64.b64encode(thought.encode()).decode()


def thought_in(signature: object) -> str:
    """Returns the thought that a signature holds. Another server's holds none that can be read."""
    if not (isinstance(signature, str) and signature.startswith(CARRIER)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(CARRIER)).decode()
    except ValueError:
        return ""
