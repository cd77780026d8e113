"""Every way of walking along a diffusion, as one kind of move.

A move calls the network once, at the state x, and makes an estimate from its output. The next
state is linear in x, the latest few estimates and fresh noise. Ancestral sampling and DDIM use
the latest estimate alone. The flow uses several, as an Adams method.

The flow is the probability-flow ODE. In the angle phi, with signal = cos(phi) and
noise = sin(phi), it is dx / dphi = velocity(x, t). A network is only asked about steps 1 to T, so
at the two ends its velocity is carried on: as it is, from step T to pure noise at pi / 2, and
fading in proportion to phi, as a smooth density's does, from step 1 to the data at 0. That last
stretch moves x as far as half of it would at full speed, so the flow runs from phi_1 / 2.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from probgen.maths.prediction import Blend, Reverse, blend, stride
from probgen.maths.schedule import Schedule

# Calls are spaced in log(noise / signal), at a density in proportion to (signal * noise) to this
# power: the state hardly moves near either end.
SPACING_POWER = 0.4
# Each move extrapolates from this many velocities, and is corrected with one more.
ORDER = 3


class Move(NamedTuple):
    """estimate = of_state * x + of_output * network(x, t), and then

    x <- keep * x + sum over j of gains[j] * (the estimate j moves ago) + scale * noise.
    """

    t: float
    at: Blend  # In floats.
    of_state: float
    of_output: float
    keep: float
    gains: list[float]
    scale: float = 0.0
    widen: float = 0.0  # How far a learned variance may raise log(scale^2).

    @property
    def gain(self) -> float:
        return self.gains[0]


def even_steps(timesteps: int, calls: int) -> list[int]:
    """Return T, ..., 1, 0: evenly spaced steps, and the data. One call goes straight to 0."""
    return [timesteps - round(i * (timesteps - 1) / max(calls - 1, 1)) for i in range(calls)] + [0]


def ancestral(schedule: Schedule, reverse: Reverse, path: list[int]) -> list[Move]:
    """Return the model's own reverse steps, across the strides of a path."""
    s, t = torch.tensor(path[1:], device="cpu"), torch.tensor(path[:-1], device="cpu")
    keep, gain, variance, widen = stride(schedule, reverse, s, t)
    rows = torch.stack([keep, gain, variance.sqrt(), widen], -1).tolist()
    places = zip(path, _blends(schedule, reverse, t), rows, strict=False)
    return [Move(t, at, 0, 1, keep, [gain], *noise) for t, at, (keep, gain, *noise) in places]


def ddim(schedule: Schedule, reverse: Reverse, path: list[int]) -> list[Move]:
    """Return moves that put the estimates of x_0 and of the noise together again at each step.

    They add no noise, except for the last, which is the model's decoder (Song et al., 2021).
    """
    moves = ancestral(schedule, reverse, path)
    for i, (move, following) in enumerate(list(pairwise(moves))):
        keep, gain = move.at.recombine(following.at.signal, following.at.noise)
        moves[i] = Move(move.t, move.at, 0, 1, keep, [gain])
    return moves


def flow(
    schedule: Schedule, reverse: Reverse, calls: int, *, to_data: bool, whole_steps: bool
) -> list[Move]:
    """Return the moves that solve the flow, from noise to data or the other way.

    Their estimates are velocities. With whole steps, there may be fewer than `calls`.
    """
    log_abar = schedule.log_alpha_bar(torch.arange(schedule.timesteps + 1, device="cpu")).numpy()
    first, last = _angle(log_abar[[1, -1]])
    # Towards the noise the first call is at the data itself, so that its density is not blurred.
    angles = _spaced(last, first, calls) if to_data else _spaced(first / 2, last, calls)
    steps = np.interp(-np.log(np.cos(angles)) * 2, -log_abar, np.arange(len(log_abar))).clip(1)
    if whole_steps:
        steps = steps.round()
        angles = np.where(angles < first * (1 - 1e-9), angles, _angle(log_abar[steps.astype(int)]))
        kept = np.sort(np.unique(angles, return_index=True)[1])
        angles, steps = angles[kept], steps[kept]
    start, end = (math.pi / 2, first / 2) if to_data else (first / 2, math.pi / 2)
    blends = _blends(schedule, reverse, torch.from_numpy(steps))
    places = zip(steps.tolist(), blends, _adams(angles, start, end), strict=True)
    return [Move(t, at, *at.recombine(-at.noise, at.signal), 1, gains) for t, at, gains in places]


def _adams(nodes: np.ndarray, start: float, end: float) -> list[list[float]]:
    """Return each move's gains, latest first, for dx = velocity * dphi with calls at the nodes.

    A move first redoes the stretch behind it with the velocity just found there, which costs no
    call, and then extrapolates over the stretch ahead. The two ends are plain Euler steps.
    """
    order = min(ORDER, max(1, len(nodes) // 4))  # With long steps, extrapolation overshoots.
    moves, guessed = [], np.zeros(1)
    for i, node in enumerate(nodes):
        behind = nodes[max(0, i - order) : i + 1][::-1]
        gains = _integrals(behind, nodes[i - 1] if i else start, node)
        gains[1:] -= guessed[: len(gains) - 1]
        final = i == len(nodes) - 1
        guessed = _integrals(behind[: 1 if final else order], node, end if final else nodes[i + 1])
        gains[: len(guessed)] += guessed
        moves.append(gains.tolist())
    return moves


def _integrals(nodes: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return the weights that integrate the polynomial through the nodes from start to end."""
    if len(nodes) == 1:
        return np.array([end - start])
    powers, scaled = np.arange(len(nodes)), (nodes - start) / (end - start)
    return (end - start) * np.linalg.solve(scaled ** powers[:, None], 1 / (powers + 1))


def _spaced(start: float, end: float, n: int) -> np.ndarray:
    """Return up to n angles from start to end."""
    if abs(end - start) < 1e-9:
        return np.array([start])
    # Beyond this there is next to no signal, and the step to the end takes it all.
    low, high = np.log(np.tan([start, end])).clip(max=12)
    log_ratio = np.linspace(low, high, 2001)
    density = np.cosh((log_ratio[1:] + log_ratio[:-1]) / 2) ** -SPACING_POWER
    clock = np.append(0, density.cumsum())
    return np.arctan(np.exp(np.interp(np.linspace(0, clock[-1], n), clock, log_ratio)))


def _angle(log_abar: np.ndarray) -> np.ndarray:
    return np.arctan2(np.sqrt(-np.expm1(log_abar)), np.exp(log_abar / 2))


def _blends(schedule: Schedule, reverse: Reverse, t: torch.Tensor) -> list[Blend]:
    return [Blend(*row) for row in torch.stack(blend(schedule, reverse.prediction, t), -1).tolist()]
