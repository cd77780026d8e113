"""Published posteriors as plain Pyro models: eight of posteriordb and one of inference-gym."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

# Steps a year. The log populations are then within 0.001 of the truth; with one step, 0.02.
RK4_STEPS = 2


@dataclass
class Problem:
    """`model(*args)`, with the true (means, sds) of some sites and, if known, its log evidence."""

    model: Callable
    args: tuple
    reference: dict[str, tuple[np.ndarray, np.ndarray]]
    log_evidence: float | None = None


def restricted(name, normal, support):
    """Sample a vector whose density is the normal's on the support, up to a constant."""
    value = pyro.sample(name, dist.ImproperUniform(support, (), normal.batch_shape))
    pyro.factor(f"{name}_prior", normal.log_prob(value).sum())
    return value


def ark(lags, y):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([lags.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def eight_schools_centered(sigma, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_noncentered(sigma, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def gp_pois_regr(x, k):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    # The published jitter is lost in float32, where the factorisation fails.
    distance = (x[:, None] - x).double() / rho
    kernel = alpha**2 * torch.exp(-(distance**2) / 2) + 1e-10 * torch.eye(len(x))
    f = pyro.deterministic("f", torch.linalg.cholesky(kernel).to(z.dtype) @ z)
    with pyro.plate("point", len(x)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def hmm_example(y):
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(2)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(2)))
    prior = dist.Normal(torch.tensor([3.0, 10.0]), 1.0)
    emission = dist.Normal(restricted("mu", prior, constraints.positive_ordered_vector), 1.0)
    # DiscreteHMM moves before it emits, so the first reading, of weight 1 a state, goes apart.
    first = emission.log_prob(y[0])
    pyro.factor("first", first.logsumexp(-1))
    transition = torch.stack([theta1, theta2]).log()
    pyro.sample("y", dist.DiscreteHMM(first, transition, emission), obs=y[1:])


def populations(z, theta, years, steps=RK4_STEPS):
    """Return (prey, predators) at the years 0 to `years`, by RK4 with `steps` steps a year."""
    growth, meeting = torch.stack([theta[0], -theta[2]]), torch.stack([-theta[1], theta[3]])

    def slope(z):
        return (growth + meeting * z.flip(-1)) * z

    h, path = 1 / steps, [z]
    for _ in range(years * steps):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        k4 = slope(z + h * k3)
        z = z + h / 6 * (k1 + 2 * (k2 + k3) + k4)
        path.append(z)
    return torch.stack(path[::steps])


def lotka_volterra(y):
    prior = dist.Normal(torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05]))
    theta = restricted("theta", prior, constraints.independent(constraints.positive, 1))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))
    z_init = pyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]).to_event(1))
    z = populations(z_init, theta, len(y) - 1)
    with pyro.plate("year", len(y)):
        pyro.sample("y", dist.LogNormal(z.log(), sigma).to_event(1), obs=y)


def kidiq(mom_iq, kid_score):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("child", len(kid_score)):
        pyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def low_dim_gauss_mix(y):
    mu = restricted("mu", dist.Normal(torch.zeros(2), 2.0), constraints.ordered_vector)
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("point", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def item_response(students, questions, student, question, correct):
    mean = pyro.sample("mean_student_ability", dist.Normal(0.75, 1.0))
    with pyro.plate("student", students):
        ability = pyro.sample("centered_student_ability", dist.Normal(0.0, 1.0))
    with pyro.plate("question", questions):
        difficulty = pyro.sample("question_difficulty", dist.Normal(0.0, 1.0))
    with pyro.plate("answer", len(correct)):
        logits = mean + ability[student] - difficulty[question]
        pyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)


def _columns(*keys):
    return lambda data: tuple(data[key] for key in keys)


def _lagged(data):
    order, y = int(data["K"]), data["y"]
    return y[:-1].unfold(0, order, 1).flip(-1), y[order:]


def _yearly(data):
    return (torch.cat([data["y_init"][None], data["y"]]),)


# Each has its model, posteriordb's name for it (data-model), and what makes arguments of the data.
POSTERIORDB = {
    "arK": (ark, "arK-arK", _lagged),
    "eight_schools_centered": (
        eight_schools_centered,
        "eight_schools-eight_schools_centered",
        _columns("sigma", "y"),
    ),
    "eight_schools_noncentered": (
        eight_schools_noncentered,
        "eight_schools-eight_schools_noncentered",
        _columns("sigma", "y"),
    ),
    "gp_pois_regr": (gp_pois_regr, "gp_pois_regr-gp_pois_regr", _columns("x", "k")),
    "hmm_example": (hmm_example, "hmm_example-hmm_example", _columns("y")),
    "lotka_volterra": (lotka_volterra, "hudson_lynx_hare-lotka_volterra", _yearly),
    "kidiq": (kidiq, "kidiq-kidscore_momiq", _columns("mom_iq", "kid_score")),
    "low_dim_gauss_mix": (low_dim_gauss_mix, "low_dim_gauss_mix-low_dim_gauss_mix", _columns("y")),
}
NAMES = (*POSTERIORDB, "item_response")


def load(name, folder):
    """Return one of `NAMES`, with the data and reference moments that the folder holds."""

    def read(stem):
        return json.loads((Path(folder) / f"{stem}.json").read_text())

    if name == "item_response":
        return _item_response(read(name))
    model, posterior, arguments = POSTERIORDB[name]
    data = read(f"{posterior.partition('-')[0]}.data")
    data = {key: torch.tensor(value, dtype=torch.float32) for key, value in data.items()}
    cells = defaultdict(list)
    for cell, moments in read(f"{posterior}.reference")["parameters"].items():
        cells[cell.partition("[")[0]].append((moments["mean"], moments["sd"]))
    reference = {site: tuple(np.array(pairs).squeeze().T) for site, pairs in cells.items()}
    return Problem(model, arguments(data), reference)


def _item_response(file):
    student, question, correct = (
        torch.tensor(file["data"][key]) for key in ("student_ids", "question_ids", "correct")
    )
    reference = {
        site: tuple(
            np.squeeze(file["truth"][f"identity_{site}_{moment}"])
            for moment in ("mean", "standard_deviation")
        )
        for site in ("mean_student_ability", "centered_student_ability", "question_difficulty")
    }
    args = (int(student.max()) + 1, int(question.max()) + 1, student, question, correct.float())
    return Problem(item_response, args, reference)
