"""What a multi-agent env says in its infos to all agents at once."""

from collections.abc import Container, Mapping
from typing import Any


def shared_info(infos: Mapping[Any, Any], agents: Container[Any]) -> dict[Any, Any]:
    """The entries of no agent, which hold for each that lacks them. RLlib's envs have theirs under one key."""
    shared = {key: value for key, value in infos.items() if key not in agents}
    common = shared.pop("__common__") if isinstance(shared.get("__common__"), dict) else {}
    return shared | common
