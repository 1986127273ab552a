"""Heads as people write them. Each maker returns a callable and the shape of its observation."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from postgame.policy.policy import Policy
from postgame.policy.watch import WatchedHead
from postgame.store.signature import Signature
from postgame.store.spaces import Space


def signature_for(space, actions=None):
    space = space if isinstance(space, Space) else Space.box(space)
    return Signature(space, actions or Space.box((1,)))


def captured(function, space, states, *, head="value", actions=None, load_as=None):
    """The policy that a checkpoint of ``function`` replays. A value head may have any width."""
    signature = signature_for(space, actions)
    rows = signature.observation_space.take(states, slice(4))
    snapshot = WatchedHead(head, function, signature).snapshot(rows)
    return Policy.from_snapshot(snapshot, signature, head=load_as or head)


def normal(n_rows, shape, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, *shape)).astype(np.float32)


def mlp(*sizes, activation=nn.ReLU):
    layers = [nn.Linear(sizes[0], sizes[1])]
    for n_in, n_out in itertools.pairwise(sizes[1:]):
        layers += [activation(), nn.Linear(n_in, n_out)]
    return nn.Sequential(*layers)


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Linear(5, 16), nn.LayerNorm(16)
        self.block, self.value, self.advantage = mlp(16, 8, 16), nn.Linear(16, 1), nn.Linear(16, 3)
        self.register_buffer("scale", torch.linspace(0.5, 2, 5))

    def forward(self, x):
        x = F.silu(self.norm(self.body(x * self.scale)))
        x = x + self.block(x)
        advantage = self.advantage(x)
        return self.value(x) + advantage - advantage.mean(1, keepdim=True)


class C51(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = mlp(5, 16, 3 * 11)
        self.register_buffer("atoms", torch.linspace(-10, 10, 11))

    def q_values(self, x):
        pmfs = torch.softmax(self.network(x).view(len(x), 3, 11), dim=2)
        return (pmfs * self.atoms).sum(2)


class SacActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.mean, self.log_std = nn.Linear(5, 16), nn.Linear(16, 2), nn.Linear(16, 2)
        self.register_buffer("action_scale", torch.tensor([2.0, 3.0]))

    def get_action(self, x):
        x = F.relu(self.fc(x))
        mean = self.mean(x)
        distribution = Normal(mean, self.log_std(x).tanh().exp())
        sample = distribution.rsample()
        log_prob = distribution.log_prob(sample).sum(1, keepdim=True)
        return sample.tanh() * self.action_scale, log_prob, mean.tanh() * self.action_scale


class NoisyLinear(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.mu = nn.Parameter(torch.randn(n_out, n_in) / math.sqrt(n_in))
        self.sigma = nn.Parameter(torch.full((n_out, n_in), 0.5))
        self.register_buffer("epsilon", torch.randn(n_out, n_in))

    def forward(self, x):
        return F.linear(x, self.mu + self.sigma * self.epsilon if self.training else self.mu)


class Dcql(nn.Module):
    """The network of Sullivan and Longo: functional ReLU after overlapping max-pooling."""

    def __init__(self, n_actions=9):
        super().__init__()
        sizes = ((1, 32, 5), (32, 32, 3), (32, 64, 2))
        self.convolutions = nn.ModuleList(nn.Conv2d(*size) for size in sizes)
        self.hidden, self.out = nn.Linear(3136, 40), nn.Linear(40, n_actions)

    def forward(self, x):
        x = x / 255
        for convolution in self.convolutions:
            x = F.relu(F.max_pool2d(convolution(x), 3, 2))
        return self.out(F.relu(self.hidden(x.view(x.size(0), -1))))


def dueling():
    return Dueling(), (5,)


def c51():
    return C51().q_values, (5,)


def sac_mean():
    actor = SacActor()
    return lambda x: actor.get_action(x)[2], (5,)


def categorical():
    network = mlp(5, 8, 3, activation=nn.Tanh)
    return functools.partial(lambda net, x: Categorical(logits=net(x)).probs, network), (5,)


def impala():
    first, second, third = nn.Conv2d(3, 4, 3, padding=1), *(nn.Conv2d(4, 4, 3, padding="same"),) * 2
    norm, instance, out = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.Linear(20, 3)

    def head(x):
        x = F.max_pool2d(first(x.permute(0, 3, 1, 2)), 3, stride=2, padding=1)
        x = x + third(F.relu(norm(second(F.relu(instance(x))))))
        pooled = F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 2).flatten(1)
        return out(torch.cat([pooled, x.amax((2, 3))], 1))

    return head, (8, 12, 3)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    attention, out = nn.MultiheadAttention(8, 2).eval(), nn.Linear(8, 3)

    def head(x):
        x = layer(x).transpose(0, 1)
        x = attention(x, x, x)[0].transpose(0, 1)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return out(torch.einsum("bsd,bse->bd", x, x) / 4)

    return head, (4, 8)


def activations():
    functions = [
        *(F.elu, F.selu, F.celu, F.mish, F.softplus, F.leaky_relu, F.relu6, F.hardswish, F.gelu),
        *(F.hardsigmoid, F.logsigmoid, F.softsign, F.tanhshrink, F.hardtanh, nn.PReLU(), torch.sin),
        lambda x: x.sign() * x.abs().log1p(),
        lambda x: torch.where(x > 0, x, 0.1 * x),
        lambda x: F.glu(torch.cat([x, x.flip(1)], 1)),
        lambda x: F.normalize(x, dim=1) + F.log_softmax(x, 1) + x.logsumexp(1, keepdim=True),
        lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-3),
        lambda x: torch.min(x, x.roll(1, 1)) + x.max(1, keepdim=True).values.clamp(min=0.3),
        lambda x: x.square() * torch.sigmoid(x.cumsum(1)),
        nn.RMSNorm(6),
    ]
    first, out = nn.Linear(5, 6), nn.Linear(6 * len(functions), 2)
    return lambda x: out(torch.cat([function(first(x)) for function in functions], 1)), (5,)


def slicing():
    convolution, out = nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), nn.Linear(12, 2)
    upward, gain = nn.ConvTranspose1d(3, 1, 2, stride=2), nn.Parameter(torch.randn(6))
    mean = np.linspace(-1, 1, 6)

    def head(x):
        a, b = x.unbind(1)
        y = torch.zeros_like(x)
        y[:, 0, :3], y[:, 1] = a.chunk(2, 1)[1], b * gain
        y[:, 1] -= torch.as_tensor(mean, dtype=torch.float32)
        z = F.max_pool1d(convolution(y + torch.ones(x.shape[0], 1, 1)), 2)
        z = F.interpolate(upward(z.tanh()), scale_factor=2, mode="linear")
        return out(z[:, :, [1, 0, *range(2, 12)]].squeeze())

    return head, (2, 6)


ZOO = [dueling, c51, sac_mean, categorical, impala, transformer, activations, slicing]
