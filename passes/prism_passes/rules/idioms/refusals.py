"""How a rule declines a call."""

from prism_passes.errors import Inapplicable, Refusal


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


def only_if(condition: object, otherwise: str) -> None:
    """Like `require`, for a rule that serves one form of its operator: the user is not told about the others."""
    if not condition:
        raise Inapplicable(otherwise)
