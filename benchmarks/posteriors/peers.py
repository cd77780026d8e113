"""The same models in NumPyro, under the same names. Nothing here imports torch."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import init_to_median

FLOAT64 = {"gp_pois_regr"}
# Options of NUTS. From the default start, rates of up to e^2, the populations overflow.
OPTIONS = {"lotka_volterra": {"init_strategy": init_to_median}}


def restricted(name, normal, support):
    value = numpyro.sample(name, dist.ImproperUniform(support, (), normal.batch_shape))
    numpyro.factor(f"{name}_prior", normal.log_prob(value).sum())
    return value


def ark(lags, y):
    alpha = numpyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([lags.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def eight_schools_centered(sigma, y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([len(y)]))
    numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_noncentered(sigma, y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    z = numpyro.sample("z", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("theta", mu + tau * z), sigma), obs=y)


def gp_pois_regr(x, k):
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    z = numpyro.sample("z", dist.Normal().expand([len(x)]))
    kernel = alpha**2 * jnp.exp(-(((x[:, None] - x) / rho) ** 2) / 2) + 1e-10 * jnp.eye(len(x))
    f = numpyro.deterministic("f", jnp.linalg.cholesky(kernel) @ z)
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def hmm_example(y):
    theta1 = numpyro.sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = numpyro.sample("theta2", dist.Dirichlet(jnp.ones(2)))
    prior = dist.Normal(jnp.array([3.0, 10.0]), 1.0)
    mu = restricted("mu", prior, constraints.positive_ordered_vector)
    emission = dist.Normal(mu, 1.0).log_prob(y[:, None])
    transition = jnp.log(jnp.stack([theta1, theta2]))

    def step(forward, emitted):
        return jnp.logaddexp(*(forward[:, None] + transition)) + emitted, None

    numpyro.factor("y", jnp.logaddexp(*jax.lax.scan(step, emission[0], emission[1:])[0]))


def lotka_volterra(y, steps):
    prior = jnp.array([1.0, 0.05, 1.0, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    theta = numpyro.sample("theta", dist.TruncatedNormal(*prior, low=0.0))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]))
    z_init = numpyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]))
    growth, meeting = jnp.stack([theta[0], -theta[2]]), jnp.stack([-theta[1], theta[3]])
    h = 1 / steps

    def slope(z):
        return (growth + meeting * z[::-1]) * z

    def step(z, _):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        k4 = slope(z + h * k3)
        return z + h / 6 * (k1 + 2 * (k2 + k3) + k4), z

    last, path = jax.lax.scan(step, z_init, length=(len(y) - 1) * steps)
    z = jnp.concatenate([path[::steps], last[None]])
    numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma), obs=y)


def kidiq(mom_iq, kid_score):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def low_dim_gauss_mix(y):
    mu = restricted("mu", dist.Normal(jnp.zeros(2), 2.0), constraints.ordered_vector)
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    first, second = (dist.Normal(mu[i], sigma[i]).log_prob(y) for i in range(2))
    numpyro.factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def item_response(students, questions, student, question, correct):
    mean = numpyro.sample("mean_student_ability", dist.Normal(0.75, 1.0))
    ability = numpyro.sample("centered_student_ability", dist.Normal().expand([students]))
    difficulty = numpyro.sample("question_difficulty", dist.Normal().expand([questions]))
    logits = mean + ability[student] - difficulty[question]
    numpyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)


def decode(weights, z):
    """Return the mean of a VAE's built-in decoder of depth 1, from its state dict."""

    def linear(name, x):
        return x @ weights[f"decoder.mlp.{name}.weight"].T + weights[f"decoder.mlp.{name}.bias"]

    h = linear("first", z)
    h = h + linear("outer.0", jax.nn.silu(linear("inner.0", jax.nn.silu(h))))
    return weights["codec.standardization.shift"] + weights["codec.standardization.scale"] * linear(
        "last", h
    )


def hierarchy(weights, treated, who, at, y):
    effect = numpyro.sample("effect", dist.Normal())
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    curve = decode(weights, numpyro.sample("curve.noise", dist.Normal().expand([len(treated), 3])))
    numpyro.sample("y", dist.Normal(curve[who, at] + effect * treated[who], noise), obs=y)
