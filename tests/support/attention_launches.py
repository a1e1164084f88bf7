"""The launches of attention and RoPE in the fake driver's log."""

from types import SimpleNamespace

ROLES = ("decoding", "prompts", "appending", "rope")


def attention_launches(calls):
    """Each has the keys of its line in the log, and one of ROLES."""
    return [
        SimpleNamespace(**call, role=role)
        for call in calls
        for role in ROLES
        if role in call.get("kernel", "")
    ]
