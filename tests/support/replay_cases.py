"""`mode="reduce-overhead"`. A GPU runs these, and so does the CPU with a stand-in for captures."""

import pytest
import torch
from torch import nn

from precast.torch import coverage
from precast.torch._graph import replaying
from support.compiling import compile_anew

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def captures(monkeypatch):
    made, record = [], replaying._record

    def counting(*arguments):
        made.append(record(*arguments))
        return made[-1]

    monkeypatch.setattr(replaying, "_record", counting)
    return made


def layers(device):
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).to(device).eval()


def test_replays_follow_inputs_and_weights_and_keep_their_results(device, captures):
    model = layers(device)
    compiled = compile_anew(model, mode="reduce-overhead", dynamic=True)
    pairs = []
    for turn, rows in enumerate((3, 3, 5, 3, 5, 5, 3, 3, 3)):
        if turn == 5:
            model[0].weight.data.mul_(2)
        if turn == 6:
            kept, model[2].bias.data = model[2].bias.data, torch.randn(8, device=device)
        x = torch.randn(rows, 64, device=device)
        pairs.append((compiled(x), model(x)))
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted)
    assert len(captures) == 3 and kept is not None
    assert max(row.calls for row in coverage(compiled).rows) == 6


def test_a_replay_keeps_strides_and_shared_memory(device, captures):
    def function(x):
        y = x.sin() + 1
        return y, y[1:, ::2].T

    compiled = compile_anew(function, mode="reduce-overhead")
    for _ in range(3):
        x = torch.randn(12, device=device)[::2].expand(4, 6)
        (y, view), wanted = compiled(x), function(x)
        torch.testing.assert_close((y, view), wanted, check_stride=True)
        assert view.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
    assert len(captures) == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "updates a tensor"),
        (lambda x: (x * 2, x[1:]), "returns a view of an input"),
    ],
)
def test_a_graph_that_cannot_be_replayed_says_so_and_runs(device, captures, function, reason):
    compiled = compile_anew(function, mode="reduce-overhead")
    x, twin = torch.ones(2, 4, device=device)
    with pytest.warns(RuntimeWarning, match=reason):
        results = [(compiled(x), function(twin)) for _ in range(3)]
    torch.testing.assert_close(*results[-1])
    assert torch.equal(x, twin) and not captures
