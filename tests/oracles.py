"""Exact answers by linear algebra. Nothing here imports probgen or forms an alpha-bar."""

import numpy as np
from scipy import stats


def chain_covariance(betas, variance=1.0):
    """Covariance of (x_0, ..., x_T) for one cell with x_0 ~ N(0, variance)."""
    betas = np.asarray(betas)
    # x_t - sqrt(1 - beta_t) x_{t-1} = sqrt(beta_t) eps_t is one linear system.
    system = np.eye(len(betas) + 1) - np.diag(np.sqrt(1 - betas), k=-1)
    root = np.linalg.solve(system, np.diag(np.sqrt([variance, *betas])))
    return root @ root.T


def regress(covariance, hidden, seen):
    """Gains and covariance of some variables given others, by Schur complement."""
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, hidden)]).T
    return gain, covariance[np.ix_(hidden, hidden)] - gain @ covariance[np.ix_(seen, hidden)]


def gaussian_kl(mean_q, cov_q, mean_p, cov_p):
    """KL between dense Gaussians, as a cross-entropy less an entropy."""
    cross = -stats.multivariate_normal(mean_p, cov_p).logpdf(mean_q)
    cross += np.trace(np.linalg.solve(cov_p, cov_q)) / 2
    return cross - stats.multivariate_normal(mean_q, cov_q).entropy()


def linear_chain_elbo(betas, slopes, variances, x_0):
    """The bound of one cell when p(x_{t-1} | x_t) = N(slope_t x_t, variance_t), x_T ~ N(0, 1).

    It is the exact evidence less the KL from the forward chain to the exact posterior.
    """
    T = len(betas)
    system = np.eye(T + 1) - np.diag(slopes, k=1)
    root = np.linalg.solve(system, np.diag(np.sqrt([*variances, 1])))
    model, latents = root @ root.T, list(range(1, T + 1))
    gain_p, cov_p = regress(model, latents, [0])
    gain_q, cov_q = regress(chain_covariance(betas), latents, [0])
    evidence = stats.norm(0, np.sqrt(model[0, 0])).logpdf(x_0)
    return evidence - gaussian_kl(gain_q[:, 0] * x_0, cov_q, gain_p[:, 0] * x_0, cov_p)


def linear_reverse(betas, noise_slope, variance):
    """Slopes and variances of the reverse chain when the predicted noise is noise_slope * x_t."""
    covariance, slopes, variances = chain_covariance(betas), [], []
    for t in range(1, len(betas) + 1):
        signal, spread = (v.item() for v in regress(covariance, [t], [0]))
        estimate = (1 - np.sqrt(spread) * noise_slope) / signal  # Of x_0, per unit of x_t.
        if t == 1:
            slopes.append(estimate)
            variances.append(betas[0])
            continue
        gain, bridge = regress(covariance, [t - 1], [t, 0])
        slopes.append(gain[0] @ [1, estimate])
        variances.append(betas[t - 1] if variance == "beta" else bridge.item())
    return np.array(slopes), np.array(variances)
