"""The loop: whom it draws, what it reports, and that it resumes to the same bits."""

import itertools
import pathlib

import numpy as np
import pytest

import rewriter as rw
from rewriter import learning
from rewriter.learning.sampling import cohort

START = {"w/1": np.zeros(3, np.float32), "file": np.float32(0)}


class Population:
    """Makes each client when it is asked for."""

    def __init__(self, size):
        self.size, self.asked = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, position):
        self.asked.append(position)
        x = np.random.default_rng(position).normal(size=(3 + position % 3, 3)).astype(np.float32)
        return {"x": x, "y": x @ np.float32([1, -2, 3]) + 1}


def loss(weights, batch):
    return np.mean((batch["x"] @ weights["w/1"] + weights["file"] - batch["y"]) ** 2)


def fed_avg(rate=0.1, weights=START, **settings):
    return learning.fed_avg(loss, weights, Population(1)[0], client_optimizer=learning.sgd(rate), **settings)


@pytest.fixture(scope="module")
def plain():
    return fed_avg()


def test_it_learns_from_a_population_that_would_not_fit(plain, tmp_path):
    population, held_out = Population(10**12), Population(1)[5]
    run = learning.train(
        plain,
        population,
        45,
        sampling=learning.uniform(4),
        evaluate=lambda w: {"loss": loss(w, held_out)},
        evaluate_every=20,
    )
    np.testing.assert_allclose(run.state.weights["w/1"], [1, -2, 3], atol=0.01)
    assert len(set(population.asked)) == len(population.asked) == 180
    table = run.metrics.to_pydict()
    assert table["clients"] == [4] * 45
    assert [i for i, x in zip(table["round"], table["eval_loss"]) if x is not None] == [20, 40, 45]
    pytest.importorskip("matplotlib")
    assert [axes.get_ylabel() for axes in run.plot(tmp_path / "plot.png").axes] == ["loss", "eval_loss"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_stack_is_a_population(plain):
    clients = [Population(1)[3 * i] for i in range(6)]
    stacked = rw.Stacked({name: np.stack([client[name] for client in clients]) for name in "xy"})
    runs = [learning.train(plain, each, 8, sampling=learning.poisson(0.2)) for each in (clients, stacked)]
    assert 0 in runs[0].metrics["clients"].to_pylist()
    np.testing.assert_equal(runs[0].state, runs[1].state)


def test_sampling_and_drop_out_have_their_rates():
    draws = [cohort(learning.poisson(0.2), 50, 0.5, 0, round) for round in range(2000)]
    assert np.bincount(np.concatenate(draws).astype(int)) / 2000 == pytest.approx([0.1] * 50, abs=0.025)
    assert np.var(list(map(len, draws))) == pytest.approx(50 * 0.1 * 0.9, rel=0.1)
    assert all(len(set(cohort(learning.uniform(9), 10, 0, 0, round))) == 9 for round in range(20))


class Killed(BaseException):
    pass


def test_killed_at_any_change_to_its_folder_a_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    parts = {"server_optimizer": learning.adam(0.1), "aggregator": learning.private_mean(learning.adaptive(), 0.1, 2)}
    process = learning.scaffold(
        loss, START, Population(1)[0], population=4, client_optimizer=learning.sgd(0.1), batch_size=2, **parts
    )

    def train(folder):
        settings = {"sampling": learning.uniform(3), "dropout": 0.2, "seed": 3, "checkpoint_every": 1}
        run = learning.train(process, Population(4), 3, checkpoint=folder, **settings)
        return run.state, dict(run.client_states), run.metrics.to_pydict()

    wanted = train(None)
    for moment in itertools.count():
        changes = itertools.count()

        def dying(change, changes=changes, moment=moment):
            def run(*args):
                if next(changes) == moment:
                    raise Killed
                return change(*args)

            return run

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(pathlib.Path, name, dying(getattr(pathlib.Path, name)))
            try:
                train(tmp_path / str(moment))
                break
            except Killed:
                pass
        np.testing.assert_equal(train(tmp_path / str(moment)), wanted)
    assert moment > 6


def test_clients_states_take_at_most_twice_their_size_on_disk(tmp_path):
    process = learning.scaffold(loss, START, Population(1)[0], population=30, client_optimizer=learning.sgd(0.1))
    settings = {"sampling": learning.uniform(8), "checkpoint_every": 1}
    kept, saved = (learning.train(process, Population(30), 20, checkpoint=x, **settings) for x in (None, tmp_path))
    np.testing.assert_equal(dict(saved.client_states), dict(kept.client_states))
    assert 30 <= sum(len(np.load(path)) for path in tmp_path.glob("clients/*")) <= 60


def test_a_checkpoint_of_another_run_is_refused_and_kept(plain, tmp_path):
    learning.train(plain, Population(4), 2, checkpoint=tmp_path)
    saved = (tmp_path / "run.npz").read_bytes()
    for process, size, rounds, message in [
        (plain, 5, 3, "whose population is 4, not 5"),
        (plain, 4, 1, "past round 1"),
        (fed_avg(weights=START | {"file": np.float64(0)}), 4, 3, r"state/weights/file is float32\[\], not float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            learning.train(process, Population(size), rounds, checkpoint=tmp_path)
    assert (tmp_path / "run.npz").read_bytes() == saved
    with pytest.warns(UserWarning, match="saved by another program"):
        learning.train(fed_avg(0.2), Population(4), 3, checkpoint=tmp_path)
    np.savez(tmp_path / "run.npz", version=2)
    with pytest.raises(ValueError, match="has version 2"):
        learning.train(plain, Population(4), 3, checkpoint=tmp_path)
    (tmp_path / "run.npz").write_bytes(saved[:100])
    with pytest.raises(ValueError, match="cannot be read as a checkpoint"):
        learning.train(plain, Population(4), 3, checkpoint=tmp_path)


def test_a_lost_round_warns_and_only_a_private_run_has_an_epsilon(plain):
    with pytest.warns(RuntimeWarning, match="not finite"):
        run = learning.train(plain, [{"x": np.full((1, 3), np.nan), "y": [0]}], 1)
    with pytest.raises(ValueError, match="no privacy guarantee"):
        run.epsilon(1e-5)
    pytest.importorskip("dp_accounting")
    private, sampling = fed_avg(aggregator=learning.private_mean(1, 1.5, 2)), learning.uniform(2)
    run = learning.train(private, Population(20), 3, sampling=sampling)
    assert run.epsilon(1e-5) == learning.epsilon(1.5, 3, 1e-5, sampling, 20)
