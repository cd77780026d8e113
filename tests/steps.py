"""Calls that between them take every kind of training step, and every sampler's."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import probgen
from tests.helpers import mixed_frame, small


def _vectors(gaps=False):
    x = torch.randn(200, 3).cumsum(1)
    return x.masked_fill(torch.rand(200, 3) < 0.1, torch.nan) if gaps else x


def _table():
    return mixed_frame(100)[["change", "claim", "share", "visits", "colour"]]


def _images():
    return torch.randint(5, (100, 1, 8, 8))


def _case(family, data, context=None, built=None, **options):
    model = getattr(probgen, family).from_data(data, context, width=8, depth=1, **built or {})
    return model, {"data": data, "context": context} | options


def _loader():
    x = _vectors()
    return small("DDPM", x), {"data": DataLoader(TensorDataset(x), 30, drop_last=True)}


def _own_decoder():
    decoder = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    return probgen.VAE((3,), 2, decoder=decoder), {"data": _vectors()}


LEVELS = {"likelihood": "discretized", "levels": 5}
# Each makes a model, and the arguments of `fit`.
FITS = {
    "VAE": lambda: _case("VAE", _vectors()),
    "VAE with gaps": lambda: _case("VAE", _vectors(gaps=True), torch.randn(200, 2)),
    "VAE of a table": lambda: _case("VAE", _table()),
    "VAE of images": lambda: _case("VAE", _images(), torch.arange(100) % 3, LEVELS),
    "VAE with a transform": lambda: _case(
        "VAE",
        torch.rand(200, 3),
        built={"likelihood": "cross_entropy"},
        transform=torch.bernoulli,
    ),
    "VAE with batch statistics": _own_decoder,
    "hierarchy, iwae": lambda: _case("HierarchicalVAE", _vectors(), objective="iwae"),
    "DDPM": lambda: _case("DDPM", _vectors()),
    "DDPM with gaps": lambda: _case("DDPM", _vectors(gaps=True), torch.randn(200, 2)),
    "DDPM of a table": lambda: _case("DDPM", _table()),
    "DDPM of images": lambda: _case("DDPM", _images(), torch.arange(100) % 3, LEVELS),
    "DDPM, hybrid": lambda: _case(
        "DDPM", _images(), built=LEVELS | {"variance": "learned"}, objective="hybrid"
    ),
    "DDPM, noise": lambda: _case("DDPM", _vectors(), objective="noise"),
    "DDPM from a loader": _loader,
}


def _sampler(case, built=None, **options):
    def make():
        model, arguments = _case("DDPM", _vectors(), built=built) if built else FITS[case]()
        probgen.fit(model, **arguments, steps=8, device="cpu", progress=False)
        context = arguments["context"]
        given = {"context": None if context is None else context[0]}
        return model, partial(model.sample, 7, seed=0, **given, **options)

    return make


# Each makes a model, and a call of its `sample` that still takes `steps`.
SAMPLERS = {
    "ode": _sampler("DDPM"),
    "ode, predicted noise": _sampler(None, {"prediction": "noise"}),
    "ddim": _sampler("DDPM with gaps", sampler="ddim"),
    "ancestral, guided": _sampler("DDPM of images", guidance=2),
    "ancestral, learned variance": _sampler("DDPM, hybrid"),
}
