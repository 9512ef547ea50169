"""Programs whose branches multiply, or whose sizes come from data.

Each has a function and a maker, `draw(random)`, which returns the arguments of one call.
"""

import torch
import torch.nn.functional as F
from torch import rand, randn

BRANCHING, FROM_DATA = {}, {}


def workload(table, draw):
    def register(function):
        table[function.__name__] = (function, draw)
        return function

    return register


def _ints(random, count, low, high):
    return [random.randint(low, high) for _ in range(count)]


@workload(BRANCHING, lambda random: (randn(4, 32), *_ints(random, 6, -40, 40)))
def splice(x, a, b, c, d, e, f):
    return torch.cat([x[:, a:b].exp(), x[:, c:d] * 2, x[:, e:f].tanh()], -1).softmax(-1)


def _crop(random):
    return randn(3, 32, 32), *_ints(random, 4, -40, 40), random.randint(0, 3)


@workload(BRANCHING, _crop)
def crop_and_pad(image, top, bottom, left, right, margin):
    return F.pad(image[:, top:bottom, left:right], (margin,) * 4) * 0.5


@workload(BRANCHING, lambda random: (randn(64, 16), *_ints(random, 12, -70, 70)))
def six_spans(x, *bounds):
    return sum(x[a:b].sum(0) for a, b in zip(bounds[::2], bounds[1::2]))


def _packed(random):
    offsets = torch.tensor([0, *_ints(random, random.randint(2, 32), 0, 200)]).cumsum(0)
    return randn(int(offsets[-1]), 128), offsets


def _padded(random):
    lengths = torch.tensor(_ints(random, random.randint(1, 8), 1, 128))
    return randn(len(lengths), 128, 256), torch.arange(128) < lengths[:, None]


@workload(FROM_DATA, lambda random: (*_packed(random), random.randint(0, 1)))
def one_sequence(packed, offsets, i):
    return packed[offsets[i] : offsets[i + 1]].softmax(0).square().sum(0)


@workload(FROM_DATA, _padded)
def trim_padding(hidden, mask):
    longest = mask.sum(1).max().item()
    return F.layer_norm(hidden[:, :longest], hidden.shape[-1:]) * mask[:, :longest, None]


@workload(FROM_DATA, lambda random: (randn(n := random.randint(0, 9000), 4), randn(n)))
def confident_boxes(boxes, logits):
    scores = logits.sigmoid()
    keep = scores > 0.5
    return (boxes[keep] * 640).clamp(0, 639), scores[keep]


@workload(FROM_DATA, _packed)
def softmax_in_each_sequence(scores, offsets):
    def spread(x):
        return x.repeat_interleave(offsets.diff(), 0, output_size=scores.shape[0])

    weights = (scores - spread(torch.segment_reduce(scores, "max", offsets=offsets))).exp()
    return weights / spread(torch.segment_reduce(weights, "sum", offsets=offsets))


def _tokens(random):
    return randn(random.randint(1, 40), 128), randn(128, 4), randn(4, 128, 128) / 11


@workload(FROM_DATA, _tokens)
def routed_experts(x, router, experts):
    weights, chosen = (x @ router).softmax(-1).topk(2, -1)
    out = torch.zeros_like(x)
    for number in range(4):
        token, slot = torch.where(chosen == number)
        out.index_add_(0, token, F.silu(x[token] @ experts[number]) * weights[token, slot, None])
    return out


@workload(FROM_DATA, _padded)
def unpad(hidden, mask):
    lengths = mask.sum(-1, dtype=torch.int32)
    tokens = hidden.flatten(0, 1)[mask.flatten().nonzero().flatten()]
    return F.rms_norm(tokens, tokens.shape[-1:]), F.pad(lengths.cumsum(0), (1, 0))


def _graphs(random):
    counts = torch.tensor(_ints(random, random.randint(8, 64), 5, 60))
    return randn(int(counts.sum()), 64), counts


@workload(FROM_DATA, _graphs)
def graph_norm(x, counts):
    def mean(values):
        return torch.segment_reduce(values, "mean", lengths=counts).repeat_interleave(counts, 0)

    centred = x - mean(x)
    return centred * (mean(centred.square()) + 1e-5).rsqrt()


def _depths(random):
    shape = 2, random.randint(100, 240), 320
    return rand(shape) + 0.1, rand(shape)


@workload(FROM_DATA, _depths)
def depth_loss(predicted, truth):
    valid = (truth > 0.1) & (truth < 0.9)
    gap = predicted[valid].log() - truth[valid].log()
    return (gap.square().mean() - 0.85 * gap.mean() ** 2).sqrt()
