"""Bad input gets one message, with its cause and remedy."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn

import probgen
from probgen import DDPM, VAE, HierarchicalVAE
from tests.helpers import FAMILIES, fit, small

X = torch.linspace(0, 1, 60).view(20, 3)


def with_value(value):
    x = X.clone()
    x[4, 2] = value
    return x


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :2], r"shape \(20, 2\).*\(N, 3\)"),
        (X[0], r"x\[None\]"),
        (X[:0], "no rows"),
        (with_value(math.inf), r"infinite.*row 4, column 2"),
        ("data.csv", "must be numbers"),
        (pd.DataFrame({"a": [1.0], "b": [2.0], "c": ["x"]}), r"not numeric: \['c'\]"),
    ],
)
def test_bad_rows_are_refused_on_every_road(family, x, message):
    model = small(family, X)
    for call in (model.elbo, model.model, model.guide, lambda x: fit(model, x, steps=1)):
        with pytest.raises(ValueError, match=message):
            call(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VAE(X), "from_data"),
        (lambda: VAE((0,)), "size in shape"),
        (lambda: VAE((3,), likelihood="poisson"), "one of 'gaussian'"),
        (lambda: VAE((3,), likelihood="bernoulli", scale=1), "has no scale"),
        (lambda: VAE((3,), levels=5), 'goes with likelihood="discretized"'),
        (lambda: VAE((3,), beta=-1), "beta must be"),
        (lambda: VAE((32, 32, 3)), "channels last"),
        (lambda: VAE((3,), decoder=nn.LazyLinear(3)), "lazy layer"),
        (lambda: HierarchicalVAE((3,), 4), "one size per level"),
        (lambda: HierarchicalVAE((3,), (2, 2), priors=[]), "each level below the top"),
        (lambda: DDPM((3,), [0.1, 0.2]), "must be a Schedule"),
        (lambda: DDPM((3,), clip=True), "needs data with a range"),
        (lambda: DDPM((3,), likelihood="bernoulli"), "'gaussian', 'discretized'"),
        (lambda: DDPM.from_data(torch.ones(5, 2)), "Every column"),
        (lambda: DDPM((3,)).model(with_value(math.nan)), "NaN.*row 4, column 2.*Drop"),
        (lambda: DDPM((3,)).guide(np.ma.masked_less(X.numpy(), 0.01)), "NaN"),
        (lambda: DDPM((1, 1, 3)).elbo(with_value(math.nan).view(-1, 1, 1, 3)), "Use a VAE"),
        (lambda: DDPM((3,)).sample(10**12), "number of samples"),
        (lambda: DDPM((3,)).sample(0), "number of samples"),
        (lambda: DDPM((3,)).sample(1, sampler="ddim", steps=1001), "from 1 to 1000"),
        (lambda: DDPM((3,), network=lambda x, t: x[:, :1]).elbo(X), "network must return"),
        (lambda: DDPM((3,), network=lambda x, t: x / 0).elbo(X), "overflows or is undefined"),
        (lambda: DDPM((3,), network=lambda x, t: x / 0).sample(2), "NaN or infinite"),
        (lambda: VAE((3,), 2, encoder=nn.Linear(3, 4)).elbo(X), r"pair \(mean, logvar\)"),
        (lambda: VAE((3,)).model(X, size=5), "whole data set"),
        (lambda: VAE((3,)).sample(2, context=1), "unconditional"),
        (lambda: VAE((3,), classes=2).sample(2), "Pass context="),
        (lambda: VAE((3,), classes=2).sample(2, context=2), "label from 0 to 1"),
        (lambda: VAE((3,), classes=2).elbo(X, [0, 1]), "each of the 20 rows"),
        (lambda: VAE((3,), classes=2).sample(2, torch.eye(2)), "not one-hot"),
        (lambda: VAE((3,), context_dim=2).sample(1, [0, math.nan]), "context has NaN"),
        (lambda: VAE.from_data(X, 2000 + torch.arange(20)), "context_dim=1"),
        (lambda: probgen.fit(X, VAE((3,))), "model and then data"),
        (lambda: fit(VAE((3,)), X, objective="noise"), "for a DDPM"),
        (lambda: fit(VAE((3,)), X, loss=Trace_ELBO), "must be a Pyro ELBO"),
        (lambda: fit(VAE((3,)), X, steps=0), "steps must be"),
        (lambda: fit(VAE((3,)), X, device="abacus"), "Cannot use the device"),
        (lambda: fit(VAE((3,)), X[:5]), "fewer than 10"),
        (lambda: fit(VAE((3,)), X, validation=with_value(math.inf)), "validation has infinite"),
        (lambda: fit(VAE((3,), classes=1), X, 0, validation=X), r"validation=\(x, context\)"),
        (lambda: fit(DDPM((3,), network=lambda x, t: x), X), "no weights"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arrays_as_numpy_really_makes_them_are_read_alike():
    model, array = small("VAE", X), X.numpy()
    frozen = array.copy()
    frozen.flags.writeable = False
    expected = model.elbo(X, seed=0).value
    for same in (array[::-1].copy()[::-1], array.astype(">f4"), np.asfortranarray(array), frozen):
        assert torch.equal(model.elbo(same, seed=0).value, expected)
