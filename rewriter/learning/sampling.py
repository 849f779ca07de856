"""Which clients take part in a round."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rewriter.learning.checks import number, whole


@dataclass(frozen=True)
class Uniform:
    clients: int


@dataclass(frozen=True)
class Poisson:
    rate: float


Sampling: TypeAlias = Uniform | Poisson


def uniform(clients: int) -> Uniform:
    """So many different clients in each round."""
    return Uniform(whole("clients", clients))


def poisson(rate: float) -> Poisson:
    """Each client joins each round with this probability."""
    return Poisson(number("rate", rate, most=1, zero=False))


def checked(sampling: Any, population: int) -> Any:
    if not isinstance(sampling, Uniform | Poisson | None):
        raise TypeError(f"`sampling` must be rw.learning.uniform(clients) or poisson(rate), not {sampling!r}")
    if isinstance(sampling, Uniform) and sampling.clients > population:
        raise ValueError(f"{sampling.clients} clients cannot be drawn from a population of {population}")
    return sampling


def cohort(sampling: Sampling | None, population: int, dropout: float, seed: int, round: int) -> list[int]:
    """The positions of those who finish the round, in order. They depend on no earlier round."""
    random = np.random.default_rng([seed, round])
    if sampling is None:
        chosen = np.arange(population)
    else:
        size = sampling.clients if isinstance(sampling, Uniform) else random.binomial(population, sampling.rate)
        chosen = np.sort(random.choice(population, size, replace=False, shuffle=False))
    return list((chosen[random.random(len(chosen)) >= dropout] if dropout else chosen).tolist())
