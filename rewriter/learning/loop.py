"""The training loop."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.checkpoints import Checkpoints
from rewriter.learning.checks import number, part, whole
from rewriter.learning.privacy import epsilon
from rewriter.learning.rounds import Process, State
from rewriter.learning.sampling import Sampling, checked, cohort
from rewriter.learning.trees import leaves, paths, tree_map

# Unless told when to save, the loop trains for this many times as long as the last checkpoint took.
_WORK_PER_SAVE = 30


@dataclass(frozen=True, eq=False)
class Run:
    """Where training ended. `client_states` has the state of each client that has one, by its position."""

    state: State = field(repr=False)
    client_states: Mapping[int, Any] = field(repr=False)
    _history: list[dict[str, Any]] = field(repr=False)
    _noise_multiplier: float | None = field(repr=False)
    sampling: Sampling | None
    population: int

    @property
    def metrics(self) -> Any:
        """An Arrow table with a row for each round. Evaluations are null in the rounds that had none."""
        import pyarrow

        names = dict.fromkeys(name for row in self._history for name in row)
        return pyarrow.table({name: [row.get(name) for row in self._history] for name in names})

    def plot(self, path: str | os.PathLike[str] | None = None, metrics: list[str] | None = None) -> Any:
        """A Matplotlib figure of these metrics, by default the loss and the evaluations, saved if there is a path."""
        from matplotlib.figure import Figure

        known = self.metrics.column_names
        names = metrics or [x for x in known if x == "loss" or (x.startswith("eval_") and x != "eval_examples")]
        if not names or not set(names) <= set(known):
            raise ValueError(f"there is no plot of {names}, as the run's metrics are {known}")
        figure = Figure(figsize=(6, 0.5 + 2.2 * len(names)), layout="constrained")
        for axes, name in zip(figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], names):
            rows = [row for row in self._history if name in row and (name != "loss" or row.get("examples", 1))]
            axes.plot([row["round"] for row in rows], [row[name] for row in rows], marker=".")
            axes.set_ylabel(name, parse_math=False)
            axes.grid(alpha=0.3)
        axes.set_xlabel("round")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def epsilon(self, delta: float) -> float:
        """The privacy that the run's weights have spent: see `rw.learning.epsilon`. Drop-out earns no credit."""
        if self._noise_multiplier is None:
            raise ValueError(
                "this run has no privacy guarantee: that needs private_mean, with no adaptive norm outside it, "
                "and an algorithm that sends nothing past the aggregator"
            )
        return epsilon(self._noise_multiplier, int(self.state.round), delta, self.sampling, self.population)


def train(
    process: Process,
    population: Any,
    rounds: int,
    *,
    sampling: Sampling | None = None,
    dropout: float = 0.0,
    evaluate: Callable[[Any], Any] | None = None,
    evaluate_every: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Run:
    """Runs a process until it has done `rounds` rounds.

    population        a list of clients, a `Stacked`, or anything with a length that loads a client when it is indexed
    sampling          `uniform(clients)` or `poisson(rate)`; by default every client takes part
    dropout           the chance that a client who is drawn does not report
    evaluate          from the weights to a number or a dict of them; it runs each `evaluate_every` rounds, and last
    checkpoint        a folder. A run that finds a checkpoint there goes on from it, to the same bits.
    checkpoint_every  in rounds; by default, as often as takes a thirtieth of the time
    progress          whether to show a bar; by default, if standard error is a terminal
    """
    from tqdm import tqdm

    part("process", process, Process, "fed_avg(...)")
    size, rounds, seed = _size_of(population), whole("rounds", rounds, 0), whole("seed", seed, 0)
    sampling, dropout = checked(sampling, size), number("dropout", dropout, most=1)
    evaluate_every = whole("evaluate_every", evaluate_every)
    every = None if checkpoint_every is None else whole("checkpoint_every", checkpoint_every)
    settings = {"seed": seed, "population": size, "sampling": repr(sampling), "dropout": dropout}
    store = Checkpoints(checkpoint, process, settings | {"noise_multiplier": process.noise_multiplier})
    state, history = store.restore() or (process.initialize(seed), [])
    if len(history) > rounds:
        raise ValueError(f"the checkpoint in {checkpoint} is of round {len(history)}, which is past round {rounds}")

    next_save, hidden = 0.0, None if progress is None else not progress
    with tqdm(total=rounds, initial=len(history), unit="round", disable=hidden) as bar:
        for round in range(len(history) + 1, rounds + 1):
            chosen = cohort(sampling, size, dropout, seed, round)
            if process.client_state is None:
                state, metrics = process.next(state, _clients(population, chosen))
            else:
                before = [store.get(position, process.client_state) for position in chosen]
                state, metrics, after = process.next(state, _clients(population, chosen), before)
                store.unsaved.update(zip(chosen, after))
            history.append(row := {"round": round} | _row(metrics, ""))
            if row.get("clients") and not row.get("updated", True):
                warnings.warn(
                    "a round's update was not finite, so the model stayed as it was; drop such clients with "
                    "rw.learning.finite(), or find the cause under rw.local_runtime(check_finite=True)",
                    RuntimeWarning,
                    stacklevel=2,
                )
            if evaluate and (round % evaluate_every == 0 or round == rounds):
                row |= _row(evaluate(state.weights), "eval_")
            if checkpoint is not None and (
                round == rounds or (round % every == 0 if every else time.monotonic() >= next_save)
            ):
                started = time.monotonic()
                store.save(state, history)
                next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - started)
            if not bar.disable:
                bar.set_postfix({k: v for k, v in row.items() if k == "loss" or k.startswith("eval_")}, refresh=False)
                bar.update()
    return Run(state, store, history, process.noise_multiplier, sampling, size)


def _size_of(population: Any) -> int:
    if isinstance(population, rw.Stacked):
        return len(leaves(population.arrays)[0])
    if isinstance(population, Mapping):
        raise TypeError("`population` is indexed by position, so give a dict's clients as list(clients.values())")
    if not (isinstance(population, Sized) and hasattr(population, "__getitem__")):
        raise TypeError(f"`population` must have a length and give a client for a position, but is {population!r:.80}")
    return len(population)


def _clients(population: Any, chosen: list[int]) -> Any:
    if isinstance(population, rw.Stacked):
        everyone = len(chosen) == _size_of(population)
        return population if everyone else rw.Stacked(tree_map(lambda x: x[chosen], population.arrays))
    if isinstance(population, list | tuple):
        return [population[position] for position in chosen]
    return rw.Shards([lambda: (population[position] for position in chosen)])


def _row(metrics: Any, prefix: str) -> dict[str, Any]:
    return {
        prefix + ("/".join(map(str, path)) or "value"): np.asarray(x).tolist() for path, x in paths(metrics).items()
    }
