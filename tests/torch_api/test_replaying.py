"""The cases of support/replay_cases.py, with a capture that runs its work again."""

from types import SimpleNamespace

import pytest

from precast.torch._graph import replaying
from support.replay_cases import *  # noqa: F403


@pytest.fixture(autouse=True)
def captures_on_the_cpu(monkeypatch):
    def record(work, device, earlier):
        found = work()

        def replay():
            for kept, new in zip(found[0], work()[0], strict=True):
                kept.copy_(new)

        return SimpleNamespace(replay=replay), found

    monkeypatch.setattr(replaying, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(replaying, "_stream_to_replay_on", lambda device: 0)
    monkeypatch.setattr(replaying, "_record", record)
