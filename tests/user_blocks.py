"""Feed-forward blocks as researchers write them. `build(Block)` puts one in each layer of a tiny model."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests import oracle

HIDDEN, EXPERTS, TOP = 64, 4, 2


class MoE(nn.Module):
    """Loops by `torch.where`."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 32), nn.SiLU(), nn.Dropout(0.5), nn.Linear(32, HIDDEN))
            for _ in range(EXPERTS)
        )

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        return self.mix(x, *self.gate(x).softmax(-1).topk(TOP)).view_as(hidden)

    def mix(self, x, weights, chosen):
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            token, slot = self.kept(*torch.where(chosen == i), len(x))
            out.index_add_(0, token, weights[token, slot, None] * expert(x[token]))
        return out

    def kept(self, token, slot, tokens):
        return token, slot


class ByMask(MoE):
    def mix(self, x, weights, chosen):
        out, gates = torch.zeros_like(x), x.new_zeros(x.shape[0], EXPERTS).scatter(1, chosen, weights)
        for expert, gate in zip(self.experts, gates.T, strict=True):
            if gate.sum() > 0:
                out[gate > 0] += gate[gate > 0, None] * expert(x[gate > 0])
        return out


class BySort(MoE):
    def sizes(self, counts):
        return counts.tolist()

    def mix(self, x, weights, chosen):
        order = chosen.flatten().argsort()
        parts = x[order // TOP].split(self.sizes(F.one_hot(chosen, EXPERTS).sum((0, 1))))
        out = x.new_empty(chosen.numel(), HIDDEN)
        out[order] = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        return out.view(-1, TOP, HIDDEN).mul_(weights[..., None]).sum(1)


class ByNumpy(BySort):
    def sizes(self, counts):
        return [int(count) for count in np.diff(counts.cpu().numpy().cumsum(), prepend=0)]


class ByToken(MoE):
    def mix(self, x, weights, chosen):
        rows = zip(x, weights, chosen, strict=True)
        return torch.stack(
            [sum(w * self.experts[i](row) for w, i in zip(ws, ids, strict=True)) for row, ws, ids in rows]
        )


class ByIndex(MoE):
    def mix(self, x, weights, chosen):
        return torch.cat([self.experts[0](x[t : t + 1]) for t in range(x.shape[0])])


class ByLen(MoE):
    def mix(self, x, weights, chosen):
        return torch.stack([expert(x) for expert in self.experts], 1)[torch.arange(len(x)), chosen[:, 0]]


class ByRowNumber(MoE):
    """It can be traced, but not proved."""

    def mix(self, x, weights, chosen):
        return torch.stack([expert(x) for expert in self.experts], 1)[torch.arange(x.shape[0]), chosen[:, 0]]


class NotesItsLoss(MoE):
    def __init__(self):
        super().__init__()
        self.stats = {}

    def mix(self, x, weights, chosen):
        self.aux_loss, self.stats["load"] = weights.mean(), chosen.flatten().bincount().tolist()
        return super().mix(x, weights, chosen)


class WithLosses(MoE):
    def forward(self, hidden, *, temperature):
        logits = self.gate(hidden) / temperature
        return super().forward(hidden), {"loss": logits.mean(), "z": logits.max().item(), "logits": logits}, None


class Unpacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = WithLosses()

    def forward(self, hidden):
        out, losses, _ = self.moe(hidden, temperature=2.0)
        self.loss = losses["loss"] + losses["z"]
        return out * losses["logits"][..., :1].sigmoid()


class Router(nn.Module):
    def forward(self, chosen):
        return chosen.flatten().argsort(), chosen.flatten().bincount(minlength=EXPERTS).tolist()


class SortsInItsRouter(MoE):
    def __init__(self):
        super().__init__()
        self.router = Router()

    def mix(self, x, weights, chosen):
        order, sizes = self.router(chosen)
        outs = [expert(part) for expert, part in zip(self.experts, x[order // TOP].split(sizes), strict=True)]
        return torch.zeros_like(x).index_add(0, order // TOP, torch.cat(outs) * weights.flatten()[order, None])


class Stacked(nn.Module):
    """As docs/compiler.md has it."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 64, HIDDEN) / 8)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 32) / 8)

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        weights, ids = self.gate(x).softmax(-1).topk(TOP)
        rows, ids = x.repeat_interleave(TOP, dim=0), ids.flatten()
        gate, up = torch.bmm(self.gate_up[ids], rows[..., None])[..., 0].chunk(2, dim=-1)
        out = torch.bmm(self.down[ids], (F.silu(gate) * up)[..., None])[..., 0] * weights.reshape(-1, 1)
        return out.view(-1, TOP, HIDDEN).sum(1).view_as(hidden)


class CapacityFactor(MoE):
    def kept(self, token, slot, tokens):
        capacity = max(100, int(1.9 * tokens / EXPERTS * TOP))
        return token[:capacity], slot[:capacity]


class FixedCapacity(MoE):
    def __init__(self):
        super().__init__()
        self.capacity = 6000

    def kept(self, token, slot, tokens):
        return token[: self.capacity], slot[: self.capacity]


class CapacityOfOneExpert(MoE):
    def mix(self, x, weights, chosen):
        dropped = (chosen[:, 0] == 3).nonzero()[max(100, len(x) * 9 // 10) :, 0]
        return super().mix(x, weights.index_fill(0, dropped, 0), chosen)


class ReusesASimilarToken(MoE):
    def forward(self, hidden):
        out, near = super().forward(hidden), F.cosine_similarity(hidden[0, 1:], hidden[0, :-1], dim=-1) > 0.99
        for token in near.nonzero().flatten().tolist():
            out[0, token + 1] = out[0, token]
        return out


class LeavesNotes(MoE):
    busiest = 0

    def forward(self, hidden, side):
        side["gate"], self.busiest = self.gate(hidden)[..., :1], hidden.max().item()
        return super().forward(hidden)


class ReadsNotes(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.moe, self.read = LeavesNotes(), read

    def forward(self, hidden):
        return self.moe(hidden, side := {}) * (1 + 1e-3 * self.read(self.moe, side))


class ExpertChoice(MoE):
    def mix(self, x, weights, chosen):
        out, (scores, tokens) = torch.zeros_like(x), self.gate(x).softmax(-1).topk(max(1, len(x) // 2), dim=0)
        for i, expert in enumerate(self.experts):
            out[tokens[:, i]] += scores[:, i, None] * expert(x[tokens[:, i]])
        return out


def _around_the_loop(name, change, **attributes):
    """A block that calls `change(self, hidden)` before its loop."""

    def initialize(self):
        MoE.__init__(self)
        for key, make in attributes.items():
            setattr(self, key, make())

    return type(name, (MoE,), {"__init__": initialize, "forward": lambda self, x: MoE.forward(self, change(self, x))})


class WarmsUp(MoE):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden) * (2 if self.calls > 1e6 else 1)


class CountsItsLoad(MoE):
    def __init__(self):
        super().__init__()
        self.load = nn.Buffer(torch.zeros(EXPERTS))

    def mix(self, x, weights, chosen):
        self.load += chosen.flatten().bincount(minlength=EXPERTS)
        return super().mix(x, weights, chosen)


class Logs(MoE):
    def __init__(self):
        super().__init__()
        self.notes = SimpleNamespace(log=[])

    def forward(self, hidden):
        self.notes.log.append(hidden.mean())
        return super().forward(hidden)


class MovesItsBias(MoE):
    def forward(self, hidden):
        out = super().forward(hidden)
        self.gate.bias.data += 1e-3
        return out


class CalibratesOnce(MoE):
    scale = None

    def forward(self, hidden):
        if self.scale is None:
            self.scale = hidden.abs().max().item()
        return super().forward(hidden / self.scale)


def _zero():
    return nn.Parameter(torch.zeros(()))


def _shifted(x):
    return F.pad(x, (0, 0, 1, -1))


def _places(x):
    return torch.arange(x.shape[1], device=x.device)[:, None]


ShiftsByZero = _around_the_loop("ShiftsByZero", lambda self, x: x + self.share * _shifted(x), share=_zero)
Convolves = _around_the_loop(
    "Convolves", lambda self, x: self.conv(x.mT)[..., :-2].mT, conv=lambda: nn.Conv1d(HIDDEN, HIDDEN, 3, padding=2)
)
BatchMean = _around_the_loop("BatchMean", lambda _, x: x - 1e-3 * x.mean(1, keepdim=True))
RescalesOutliers = _around_the_loop("RescalesOutliers", lambda _, x: x / x.abs().max() if x.abs().max() > 1e3 else x)
ByPlace = _around_the_loop("ByPlace", lambda _, x: x + 1e-6 * _places(x))
ByPlaceTimesZero = _around_the_loop("ByPlaceTimesZero", lambda self, x: x + self.share * _places(x), share=_zero)
AtOneLength = _around_the_loop("AtOneLength", lambda _, x: 2 * x if x.shape[1] == 300 else x)
AtAFewTokens = _around_the_loop("AtAFewTokens", lambda _, x: 2 * x if 8 < x.shape[1] < 12 else x)
MixesAtAWidth = _around_the_loop("MixesAtAWidth", lambda _, x: x.flip(1) if x.shape[1] == 64 else x)
Noisy = _around_the_loop("Noisy", lambda _, x: x + 1e-9 * torch.randn_like(x))


class UsesItsLoss(Unpacks):
    def forward(self, hidden):
        out, losses, _ = self.moe(hidden, temperature=2.0)
        return out + losses["loss"]


class RunningMean(nn.Module):
    """It can be traced, and reads its state before it updates it."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(HIDDEN))

    def forward(self, hidden):
        out = hidden - self.mean
        self.mean = 0.9999 * self.mean + 0.0001 * hidden.mean((0, 1))
        return out


def make(kind, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return kind().eval()


def build(kind, layers=1):
    model = oracle.one_layer(num_hidden_layers=layers, first_k_dense_replace=layers)
    for number, layer in enumerate(model.model.layers):
        layer.mlp = make(kind, number)
    return model
