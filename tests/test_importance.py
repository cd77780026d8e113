"""The one importance-sampling loop, on Gaussian targets whose integrals are known."""

import pytest
import torch
from torch.distributions import Normal

from probgen.tasks.importance import Candidates, Precision, Round, importance
from tests.helpers import assert_moments


def shifted_targets(means, calls):
    """The proposal is N(0, 1), and a row's target is e^3 N(its mean, 1)."""

    def propose(rows, n):
        calls.append((n, rows.tolist()))
        x = torch.randn(len(rows), n, dtype=torch.float64)
        log_weights = 3 + Normal(means[rows, None], 1).log_prob(x) - Normal(0, 1).log_prob(x)
        return Candidates(log_weights, x[..., None])

    return propose


def test_only_imprecise_rows_go_on_and_their_errors_are_honest():
    means, calls = torch.tensor([0.05, 1.0]).repeat(300), []
    rounds = [Round(shifted_targets(means, calls), n) for n in (100, 10_000)]
    result = importance(rounds, torch.arange(600), Precision(stderr=0.02), draws=20)
    assert sorted(row for n, rows in calls if n > 100 for row in rows) == list(range(1, 600, 2))
    assert result.stderr.max() < 0.02
    assert_moments((result.log_mean - 3) / result.stderr, 0, 1)
    assert_moments(result.draws[1::2].flatten(), 1, 1)
    # The weights' second moment is exp(mean^2).
    assert result.ess[1::2].mean().item() == pytest.approx(10_000 / torch.e, rel=0.02)
