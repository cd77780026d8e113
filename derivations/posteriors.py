"""Pyro models whose posteriors can be drawn from exactly, and checks on many such draws."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import linalg, stats

from derivations.compare import floats, mean_is, tensor
from probgen.bayes import planning
from probgen.bayes.model.program import seeded_program

RARE = 2 * stats.norm.sf(6)  # The chance of six standard errors.


def planned(model):
    with seeded_program(model, (), None, 0) as program:
        return planning.plan(program)


def state_at(target, u):
    return target.state(tensor(u), target.joint.zeros(len(u), 0))


def mean_within(draws, expected, cap):
    """The mean is within six standard errors, and those come to less than `cap`."""
    assert np.all(6 * floats(draws).std(0) / math.sqrt(len(draws)) < cap)
    mean_is(draws, expected)


def misfit(rows, states, chances):
    """Return the p-value of Pearson's test that rows are draws of the states with these chances."""
    place = {tuple(state): i for i, state in enumerate(floats(states).tolist())}
    counts = np.bincount([place[tuple(row)] for row in rows.tolist()], minlength=len(states))
    expected = len(rows) * chances
    if counts[expected == 0].any():
        return 0.0
    few = expected <= max(20, expected.min())  # These are counted as one.
    return stats.chisquare(*(np.append(v[~few], v[few].sum()) for v in (counts, expected))).pvalue


class Bananas:
    """Groups (a, b) under a shared mean, with one observation y of each a.

    The mean, a and y are jointly Gaussian, and b bends each group's posterior into a parabola.
    Points are (mean, a_1, b_1, a_2, b_2, ...).
    """

    def __init__(self, y):
        self.y, n = floats(y), len(y)
        # The mean, the a and the y, as sums of independent standard normals.
        ones, eye, zeros = np.ones((n, 1)), np.eye(n), np.zeros((n, n))
        mix = np.block([[np.eye(1, 1 + 2 * n)], [ones, eye, zeros], [ones, eye, eye]])
        joint = mix @ mix.T
        self.of_data, cross = joint[-n:, -n:], joint[:-n, -n:]
        self.mean = cross @ np.linalg.solve(self.of_data, self.y)
        covariance = joint[:-n, :-n] - cross @ np.linalg.solve(self.of_data, cross.T)
        self.root = np.linalg.cholesky(covariance)
        self.target = planned(self.model)
        assert (self.target.group_start, self.target.groups.count) == (1, n)

    def model(self):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", len(self.y)):
            a = pyro.sample("a", dist.Normal(mean, 1.0))
            pyro.sample("b", dist.Normal(a**2 / 2, 0.5))
            pyro.sample("y", dist.Normal(a, 1.0), obs=tensor(self.y))

    def log_evidence(self, kept=slice(None)):
        return stats.multivariate_normal(cov=self.of_data[kept][:, kept]).logpdf(self.y[kept])

    def draw(self, n):
        noise = floats(torch.randn(n, self.target.dim, dtype=torch.float64))
        linear = self.mean + noise[:, : len(self.mean)] @ self.root.T
        a = linear[:, 1:]
        groups = np.stack([a, a**2 / 2 + noise[:, len(self.mean) :] / 2], 2)
        return state_at(self.target, np.hstack([linear[:, :1], groups.reshape(n, -1)]))

    def whiten(self, u):
        """Map exact draws, and no others, to independent standard normals."""
        u = floats(u)
        a, b = u[:, 1::2], u[:, 2::2]
        linear = np.hstack([u[:, :1], a]) - self.mean
        return np.hstack([linalg.solve(self.root, linear.T).T, 2 * (b - a**2 / 2)])
