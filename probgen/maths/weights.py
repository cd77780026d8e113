"""Importance weights, given as logs along the last dim and not normalised."""

import math

import torch
from torch import Tensor


def log_mean(log_weights: Tensor) -> Tensor:
    """Return the log of the mean weight."""
    return log_weights.logsumexp(-1) - math.log(log_weights.shape[-1])


def effective_size(log_weights: Tensor) -> Tensor:
    """Return how many equally weighted draws these are worth."""
    return 1 / log_weights.softmax(-1).square().sum(-1)


def resample(log_weights: Tensor, n: int) -> Tensor:
    """Return n indices in rising order, each as nearly in proportion to its weight as can be."""
    edges = log_weights.softmax(-1).cumsum(-1)
    places = (torch.arange(n, device=edges.device) + torch.rand_like(edges[..., :1])) / n
    return torch.searchsorted(edges[..., :-1] / edges[..., -1:], places, right=True)
