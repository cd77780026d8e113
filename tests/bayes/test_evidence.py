"""The log evidence's stated error covers its true one. `pytest -s` prints the figures."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

from tests.bayes.exact import SCHOOLS, Subjects, by_quadrature, exact_schools, run, schools

RUNS = 20  # Of each kind, each with data of its own.


def regression_with_unknown_noise():
    x = torch.randn(30, 5, dtype=torch.float64)
    y = x @ torch.randn(5).double() + torch.randn(30)

    def model():
        sd = pyro.sample("variance", dist.InverseGamma(2.0, 2.0)).sqrt()
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(5), 3 * sd).to_event(1))
        pyro.sample("y", dist.Normal(x @ slopes, sd), obs=y)

    return model, stats.multivariate_t(shape=9 * x @ x.T + torch.eye(30), df=4).logpdf(y)


def skewed_rate():
    counts = torch.poisson(torch.full((4,), 0.5))

    def model():
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.HalfCauchy(1.0))), obs=counts)

    def density(rate):
        return stats.halfcauchy.pdf(rate) * stats.poisson.pmf(counts, rate).prod()

    return model, by_quadrature(density, 0, 30)[2]


def schools_with_an_unknown_spread():
    sigma = SCHOOLS[0]
    y = torch.randn(8) * (sigma**2 + 100).sqrt()
    return lambda: schools(sigma, y), exact_schools(sigma, y)[2]


def subjects(n):
    data = Subjects.simulate(n)
    return data.model, data.exact()[0][2]


KINDS = {
    "regression with unknown noise": regression_with_unknown_noise,
    "a skewed rate": skewed_rate,
    "eight schools": schools_with_an_unknown_spread,
    "12 subjects": lambda: subjects(12),
    "30 subjects": lambda: subjects(30),
}


def test_nine_runs_in_ten_lie_within_two_stated_errors():
    scores, methods = [], set()
    for kind, simulate in KINDS.items():
        errors, stated = np.empty((2, RUNS))
        for seed in range(RUNS):
            model, exact = simulate()
            facts = run(model, seed=seed).posterior.attrs
            assert facts["evidence_reliable"]
            errors[seed], stated[seed] = facts["log_evidence"] - exact, facts["log_evidence_stderr"]
            methods.add(facts["evidence_note"])
        print(f"{kind}: {(abs(errors) < 2 * stated).sum()} of {RUNS}, error {errors.std():.3f}")
        assert stated.max() < 0.05
        assert abs((errors / stated).mean()) < 5 / math.sqrt(RUNS)
        scores.extend(errors / stated)
    assert methods == {"By bridge sampling.", "By nested importance sampling."}
    assert np.mean(np.abs(scores) < 2) >= 0.9
