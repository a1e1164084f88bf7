"""Small programs for `precast-build compile`, each of which returns a dict of named results.

They need only torch, so a machine with a GPU can make the right results by itself.
"""

import functools
import math

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

BATCH, TOKENS = Dim("batch", min=1, max=8), Dim("tokens", min=1, max=300)


class Case(nn.Module):
    """`sizes` has the dimensions of some calls, and `dynamic` the axes that have them."""

    sizes = ((1,), (3,))
    dynamic = ({0: BATCH},)

    def inputs(self, *sizes):
        raise NotImplementedError


def _norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight.data, norm.running_var):
        tensor.uniform_(0.5, 1.5)
    for tensor in (norm.bias.data, norm.running_mean):
        tensor.normal_(0, 0.3)
    return norm


class Images(Case):
    """The layers of ResNet, MobileNet and ViT."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 7, 2, 3), _norm(24), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(24, 24, 3, padding=1, bias=False), _norm(24))
        self.expand = nn.Sequential(nn.Conv2d(24, 136, 1), _norm(136), nn.ReLU6())
        self.depthwise = nn.Sequential(
            nn.Conv2d(136, 136, 3, 2, groups=136), _norm(136), nn.ReLU6()
        )
        self.grouped = nn.Conv2d(24, 12, 3, padding=1, groups=3)
        self.patches = nn.Conv2d(3, 40, 8, 8)
        self.head = nn.Linear(136, 16)

    def inputs(self, batch):
        return (torch.randn(batch, 3, 33, 41),)

    def forward(self, x):
        pooled = F.max_pool2d(self.stem(x), 3, 2, 1)
        h = self.block(pooled)
        h += pooled
        h = h.relu()
        wide = self.depthwise(F.pad(self.expand(h), (0, 1, 0, 1)))
        return {
            "logits": self.head(F.adaptive_avg_pool2d(wide, 1).flatten(1)),
            "grouped": self.grouped(h),
            "patches": self.patches(x).flatten(2).transpose(1, 2),
        }


class Text(Case):
    """The layers of BERT, and a decoder's attention."""

    sizes = ((1, 1), (3, 70), (2, 133))
    dynamic = ({0: BATCH, 1: TOKENS}, {0: BATCH, 1: TOKENS})

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 96), nn.Embedding(300, 96)
        self.norm, self.up = nn.LayerNorm(96), nn.Linear(96, 264)
        self.q, self.k, self.v, self.out = (nn.Linear(96, 96) for _ in range(4))
        self.down = nn.Linear(264, 96)
        self.norm.weight.data.uniform_(0.5, 1.5)

    def inputs(self, batch, tokens):
        lengths = torch.randint(1, tokens + 1, (batch, 1))
        return torch.randint(50, (batch, tokens)), (torch.arange(tokens) < lengths).long()

    def forward(self, ids, mask):
        places = torch.arange(ids.shape[1], device=ids.device)
        h = self.norm(self.words(ids) + self.places(places))
        q, k, v = (f(h).unflatten(2, (4, 24)).transpose(1, 2) for f in (self.q, self.k, self.v))
        seen = F.scaled_dot_product_attention(q, k, v, mask.bool()[:, None, None])
        h = self.norm(h + self.out(seen.transpose(1, 2).flatten(2)))
        h = h + self.down(F.gelu(self.up(h)))
        options = {"is_causal": True, "enable_gqa": True, "scale": 0.5}
        return {
            "hidden": h,
            "sentence": (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
            "causal": F.scaled_dot_product_attention(q, k[:, :2], v[:, 2:], **options),
        }


class Windows(Case):
    sizes = ((1, 9), (2, 14))
    dynamic = ({0: BATCH, 2: Dim("height", min=9, max=40)},)

    def __init__(self):
        super().__init__()
        self.dilated = nn.Conv2d(6, 5, (3, 2), (2, 1), (3, 1), (2, 3))
        self.same = nn.Conv2d(6, 8, (2, 3), padding="same")
        self.deep = nn.Conv2d(6, 20, (7, 9), padding=4)
        self.line = nn.Conv1d(6, 7, 3, 2, 1)
        self.volume = nn.Conv3d(1, 4, 2, padding=1)
        self.transposed = nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1)
        self.groups = nn.GroupNorm(2, 6)

    def inputs(self, batch, height):
        return (torch.randn(batch, 6, height, 10),)

    def forward(self, x):
        return {
            "dilated": F.silu(self.dilated(x)),
            "same": self.same(x),
            "deep": self.deep(x),
            "line": self.line(x[:, :, 0]),
            "volume": self.volume(x[:, None]),
            "transposed": self.transposed(x),
            "group_norm": self.groups(x),
            "average": F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            "ceiling": F.avg_pool2d(x[:, :, :8], 3, 2, 1, ceil_mode=True),
            "peaks": F.max_pool1d(x[:, 0], 2, 3, 1, 2, ceil_mode=True),
            "uneven": F.adaptive_avg_pool2d(x[:, :, :7], (3, 4)),
            "nearest": F.interpolate(x, scale_factor=2),
            "bilinear": F.interpolate(x[:, :, :5], (7, 13), mode="bilinear"),
            "unfolded": x.unfold(3, 4, 2)[:, :, :5].diagonal(1, 1, 2),
            "reflected": F.pad(x, (2, 1, 0, 0), "reflect"),
        }


class Rows(Case):
    """Reductions and orders, at widths that divide a row among threads in each way."""

    sizes = ((1, 2), (3, 37))
    dynamic = ({0: BATCH, 1: Dim("length", min=2, max=300)}, {0: BATCH})

    def inputs(self, batch, length):
        return torch.randn(batch, length, 20), torch.randn(batch, 9000)

    def forward(self, x, long):
        steps = (x * 2).round()
        return {
            "softmax": x.softmax(1),
            "log_softmax": long.log_softmax(-1),
            "wide_norm": F.rms_norm(long[:, :1100], [1100], eps=1e-5),
            "variance": x.var(-1),
            "least": x.amin((0, 2)),
            "any": (x > 2).any(-1),
            "argmax": steps.argmax(1),
            "running": (x > 0).cumsum(1),
            "sorted": torch.stack(steps.sort(stable=True, descending=True)),
            "top": x.topk(3).values,
            "unit": F.normalize(x, dim=-1),
            "scores": x @ x.mT,
            "steps": F.scaled_dot_product_attention(x, x, x, is_causal=True),
            "einsum": torch.einsum("blc,bld->bcd", x, x.flip(-1)),
        }


class Elements(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.tensor([3, -1, 0, 3]))

    def inputs(self, batch):
        return (torch.randn(batch, 5, 19),)

    def forward(self, x):
        whole, (left, right) = (x * 9).long(), x[..., :18].chunk(2, -1)
        divisor = whole.roll(1, 2) * 2 + 1
        return {
            "functions": x.tanh() + x.erf() * x.sin() - x.abs().log1p() + F.softplus(x) + F.elu(x),
            "powers": x**3 + (x.abs() + 1) ** -0.5 + 2**x - F.hardsigmoid(x) + F.leaky_relu(x),
            "masked": x.masked_fill(x < 0, -math.inf).clamp(min=-2),
            "floor": whole // divisor * 100 + whole % divisor,
            "narrow": (whole * 40).to(torch.int8) * 3,
            "logic": ~(x > 0) | (whole == 3) & (x <= 0.4),
            "rounded": (x - x.bfloat16().to(x.dtype)) * 100,
            "rotated": torch.cat([-right, left], -1),
            "many": torch.cat([x[:, i : i + 1] * i for i in range(5)] + [x[:, ::2]], 1),
            "indexed": x[:, self.order, self.order] + x.index_select(1, self.order.abs())[..., 0],
            "gathered": x.gather(2, whole.abs().clamp(max=18)[:, :2]),
            "repeated": x.permute(2, 0, 1).repeat(2, 1, 2),
            "triangle": x.triu(1),
            "put": x.slice_scatter(left[..., :5], 2, 3, 13, 2),
            "itself": x,
        }


class Changes(Case):
    """Updates of views, branches, and numbers that come from tensors."""

    sizes = ((1,), (3,), (6,))

    def inputs(self, batch):
        return (torch.randn(batch, 4, 6),)

    def forward(self, x):
        h = x * 2
        early, (left, right) = h[:, 1], h.chunk(2, -1)
        h[..., 1:3] += x[..., :2]
        h[:, 0] = 1
        h.diagonal(1, 1, 2).mul_(3)
        before = h + 1
        h.view(-1, 4, 3, 2).permute(3, 0, 1, 2)[0].neg_()
        h[h > 2] = 0.5
        return {
            "updated": h,
            "views": early + torch.cat([right, left], -1)[:, 2] + before[:, 3],
            "branch": torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * 3, (x,)),
            "by_size": torch.cond(x.shape[0] > 4, lambda t: t + 1, lambda t: t.abs(), (x,)),
            "item": (x / (x.max().item() * 2 + 9)).clamp(max=x[0, 0, 0].item()),
            "strided": (x.mT + 1).as_strided((x.shape[0], 3, 2), (24, 5, 2), 1),
        }


class Rare(Case):
    """What TVM's importer knows, but has no loops for or gets wrong."""

    sizes = ((1, 9), (2, 14))
    dynamic = ({0: BATCH, 2: Dim("height", min=9, max=40)},)

    def inputs(self, batch, height):
        return (torch.randn(batch, 2, height, 10),)

    def forward(self, x):
        steps, smoothly = (x * 2).round(), {"antialias": True, "size": (4, 13)}
        return {
            "products": (x[:, 0] / 4 + 1).cumprod(1) + x[:, 1].prod(-1, keepdim=True),
            "median": x.median(2).values,
            "peaks": F.max_pool2d(steps, 3, 2, 1, return_indices=True)[1],
            "powers": steps.long() ** steps.flip(1).long(),
            "among": torch.isin(steps, steps[0, 0, 0], invert=True),
            "decimals": (steps / 3).round(decimals=2) + x.take(torch.tensor([-1])),
            "norm": F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].exp(), None, x[0, :, 0, 2]),
            "uneven": F.adaptive_avg_pool2d(x, (4, 3)),
            "bilinear": F.interpolate(x, mode="bilinear", **smoothly),
            "bicubic": F.interpolate(x, mode="bicubic", align_corners=True, **smoothly),
            "halved": F.interpolate(x, scale_factor=0.5),
            "transposed": F.conv_transpose1d(x[:, :, 0], x[0, :, :3, :2], stride=2, groups=2),
        }


class Imported(Case):
    """Operators that only TVM's importer knows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.tensor([[4, 0, 2]] * 5))

    def inputs(self, batch):
        return (torch.randn(batch, 5, 6),)

    def forward(self, x):
        places = self.places.expand(x.shape[0], -1, -1)
        put, whole = x.clone(), (x * 3).long()
        put[:, self.places[0] - 5] = x[:, :3] * 2
        return {
            "product": x[..., :2].prod(),
            "scattered": x.scatter(2, places, x[..., :3] * 2),
            "filled": x.scatter(2, places, 7).scatter_add(1, places[:, :2] // 4, x),
            "put": put,
            "added": x.index_add(2, self.places[0] // 4, x[..., :3]),
            "integers": whole @ whole.mT,
        }


CASES = {kind.__name__.lower(): kind for kind in Case.__subclasses__()}


@functools.cache
def made(name, dtype=torch.float32):
    """Its weights are those of the 16-bit model, whatever `dtype` is."""
    torch.manual_seed(0)
    return CASES[name]().eval().requires_grad_(False).bfloat16().to(dtype)


def inputs_of(name, sizes, dtype=torch.float32):
    torch.manual_seed(sum(sizes))
    inputs = made(name).inputs(*sizes)
    return tuple(x.bfloat16().to(dtype) if x.is_floating_point() else x for x in inputs)


def save(name, path, dtype=torch.float32):
    model = made(name, dtype)
    inputs = inputs_of(name, model.sizes[1], dtype)
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=model.dynamic), path)
    return path


def faults_of(name, sizes, dtype, run):
    """The results of `run` whose error against float32 is over twice eager's in this type."""
    inputs = inputs_of(name, sizes, dtype)
    found, eager = run(*inputs), made(name, dtype)(*inputs)
    right = made(name)(*inputs_of(name, sizes))
    faults = {}
    for key, wanted in right.items():
        result, size = found[key].cpu(), wanted.double().square().mean().sqrt()
        if (result.dtype, result.shape) != (eager[key].dtype, wanted.shape):
            faults[key] = result.dtype, result.shape
            continue
        error, usual = (
            (item.double() - wanted.double()).square().mean().sqrt()
            for item in (result, eager[key])
        )
        if not error <= 2 * usual + 2e-6 * size:
            faults[key] = float(error), float(usual)
    return faults
