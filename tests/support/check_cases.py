"""Programs for which torch raises on some inputs. Each takes a vector of ids."""

import torch
from torch import nn
from torch.nn import functional as F

ROWS = 5
GOOD = [4, 1, 2]
OUT_OF_RANGE = "an id or an index is out of range: pass inputs that keep it from"


def _asserting(ids, table):
    torch._assert_async(ids.sum() < 9, 'too "many" é')
    return ids + 1


def _checking_an_item(ids, table):
    first = ids[0].item()
    torch._check(first != 3)
    return ids + first


def _checking_a_flag(ids, table):
    torch._check((ids > 0).all().item())
    return ids + 1


def _in_branches(ids, table):
    """Each branch would fail for inputs that the other takes."""

    def high(ids, table):
        return torch.cond(ids[1] > 0, lambda: table[ids - 10], lambda: table[ids - 20], ())

    return torch.cond(ids[0] < 10, lambda ids, table: table[ids], high, (ids, table))


def _unpooling(ids, table):
    image = ids[:2].expand(2, 1, 2)
    return F.max_unpool2d(table[:2, None, :2], image, (1, 2), output_size=(1, 5))


def _binary_loss(ids, table):
    return F.binary_cross_entropy(ids[0] / 4, ids[1] / ids[-1])


def _column(table):
    return table[:, 0].clone()


# Each has its function, some ids that it refuses, and words of the error.
USUAL = {
    "embedding": (F.embedding, [[4, 5, 0], [0, 1, -1], [2**32, 1, 1]], f"{OUT_OF_RANGE} 0 to 4"),
    "index": (lambda ids, table: table[ids].argmax(1), [[5, 0], [-6, 0]], "from -5 to 4"),
    "division": (lambda ids, table: 7 // ids, [[3, 0]], "it divides by 0"),
    "assertion": (_asserting, [[5, 4]], "assertion, 'too \"many\" é', fails"),
    "item": (_checking_an_item, [[3, 1]], "the program's assertion"),
    "branches": (_in_branches, [[5, 1], [15, 1], [10, 0]], OUT_OF_RANGE),
}
_BEYOND, _EITHER_SIDE = [[1, 5]], [[1, 5], [-1, 1]]
RARE = {
    "flag": (_checking_a_flag, [[3, 0]], "the program's assertion"),
    "remainder": (lambda ids, table: (ids + 3) % ids, [[3, 0]], "divides by 0"),
    "narrow": (lambda ids, table: (ids * 60).byte() // 300 // ids[0], [[256, 1]], "divides by 0"),
    "nan": (lambda ids, table: table[(ids / ids).long()], [[3, 0]], OUT_OF_RANGE),
    "ratio": (lambda ids, table: ids * (1 / ids[1].item()), [[3, 0]], "divides by 0"),
    "probability": (_binary_loss, [[5, 1, 2], [-1, 1, 2], [1, 3, 2], [1, 0, 0]], "from 0 to 1"),
    **{
        name: (function, refused, "")
        for name, (function, refused) in {
            "gather": (lambda ids, table: table[:, 0].gather(0, ids), _EITHER_SIDE),
            "index_select": (lambda ids, table: table.index_select(0, ids), _EITHER_SIDE),
            "take": (lambda ids, table: table.take(ids * 16), _BEYOND),
            "index_put": (lambda ids, t: _column(t).index_put((ids,), ids + 0.5), _BEYOND),
            "index_add": (lambda ids, t: _column(t).index_add(0, ids, ids + 0.5), _EITHER_SIDE),
            "index_copy": (lambda ids, t: _column(t).index_copy(0, ids, ids + 0.5), _EITHER_SIDE),
            "index_fill": (lambda ids, t: _column(t).index_fill(0, ids, 2.0), _BEYOND),
            "scatter": (lambda ids, t: _column(t).scatter(0, ids, 2.0), _EITHER_SIDE),
            "scatter_add": (lambda ids, t: _column(t).scatter_add(0, ids, ids + 0.5), _EITHER_SIDE),
            "one_hot": (lambda ids, table: F.one_hot(ids, ROWS), _EITHER_SIDE),
            "loss": (lambda ids, t: F.cross_entropy(ids[:, None] * t[:, 0], ids), _EITHER_SIDE),
            "unpool": (_unpooling, [[1, 5], [-1, 1]]),
            "positions": (lambda ids, table: table[torch.arange(ids.shape[0])], [[0] * 6]),
        }.items()
    },
}
CASES = USUAL | RARE
ALSO_GOOD = {"index": [[-5, 4]], "branches": [[10, 14], [-3, 0]], "loss": [[-100, 2]]}
ALSO_GOOD |= {"index_fill": [[-5, -1]], "index_put": [[-5, -1]], "probability": [[0, 2, 2]]}


class Checked(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function = CASES[name][0]
        self.register_buffer("table", torch.arange(ROWS * 16.0).view(ROWS, 16).sin())

    def forward(self, ids):
        return self.function(ids, self.table)


def save(name, path):
    sizes = ({0: torch.export.Dim("count", min=2, max=100_000)},)
    program = torch.export.export(Checked(name), (torch.tensor(GOOD),), dynamic_shapes=sizes)
    torch.export.save(program, path)
    return path
