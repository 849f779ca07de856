"""Each example runs, and computes what it says."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import rewriter as rw
from rewriter.language.terms import Operation, subterms


def example(name, *needs):
    for module in needs:
        pytest.importorskip(module)
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_fedavg_reaches_95_percent_on_held_out_digits(tmp_path):
    accuracies = example("fedavg", "sklearn", "matplotlib").main(rounds=60, plot=tmp_path / "plot.png")
    assert accuracies[0] < 0.5
    assert accuracies[-1] >= 0.95
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_one_full_batch_step_of_fedavg_is_gradient_descent():
    fedavg = example("fedavg", "sklearn", "matplotlib")
    one_round = fedavg.build_round(
        make_batches=lambda data, key: {name: rows[None] for name, rows in data.items()},
        update_server=lambda state, change: {name: w + change[name] for name, w in state["model"].items()},
    )
    clients, state = fedavg.load(7)[0], fedavg.initial_state()
    assert len({len(client["y"]) for client in clients}) > 1

    x, y = (np.concatenate([client[name] for client in clients]) for name in "xy")
    w = {name: part.astype(np.float64) for name, part in state["model"].items()}
    hidden = np.maximum(x @ w["w1"] + w["b1"], 0)
    odds = np.exp(hidden @ w["w2"] + w["b2"])
    error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[y]) / len(y)
    back = error @ w["w2"].T * (hidden > 0)
    slopes = {"w1": x.T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}

    for name, stepped in one_round(state, clients)[0].items():
        np.testing.assert_allclose(stepped, w[name] - fedavg.CLIENT_RATE * slopes[name], rtol=0, atol=1e-7)


@pytest.fixture(scope="module")
def private():
    return example("private_fedavg", "sklearn", "dp_accounting")


def test_private_fedavg_learns_and_spends_privacy(private):
    assert private.main(rounds=15) > 0.75
    assert 0 < private.epsilon(15) < private.epsilon(40) < 6


def test_clipping_is_in_the_clients_section_and_noise_is_not(private):
    def operations(uri):
        calls = [t for t in subterms(rw.compile(private.one_round).term) if getattr(t, "children", ())]
        functions = [t.argument.children[0] for t in calls if getattr(t.children[0], "uri", None) == uri]
        return {t.op.name for t in subterms(*functions) if isinstance(t, Operation)}

    assert {"sqrt", "maximum"} <= operations("federated_map")
    assert "random_bits" in operations("federated_apply") - operations("federated_map")


def test_one_client_moves_the_sum_by_the_clip_and_the_noise_has_its_scale(private):
    zeros = np.zeros((65, 10), np.float32)
    state = {"model": zeros, "velocity": zeros, "key": rw.random.key(1)}
    outlier = {"x": np.full((2, 64), 100, np.float32), "y": np.array([3, 3])}
    noise, with_outlier = (private.one_round(state, cohort)["velocity"] * private.COHORT for cohort in ([], [outlier]))
    assert np.linalg.norm(with_outlier - noise) == pytest.approx(private.CLIP, rel=1e-4)
    assert noise.std() == pytest.approx(private.NOISE_MULTIPLIER * private.CLIP, rel=0.1)


def test_analytics_agree_with_numpy_on_the_pooled_table():
    analytics = example("analytics")
    with pytest.warns(UserWarning, match="155 rows"):
        result = analytics.main()
    table = pytest.importorskip("pandas").read_csv(analytics.TABLE).dropna(subset="tailnum")
    delay, visits = table.arr_delay.dropna().to_numpy(), table.dest.value_counts()[:5]

    assert (result["mean_delay"], result["variance"]) == pytest.approx((delay.mean(), delay.var()), rel=1e-12)
    assert result["histogram"].tolist() == np.histogram(delay.clip(-90, 360), analytics.EDGES)[0].tolist()
    exact = np.quantile(delay, analytics.QUANTILES, method="inverted_cdf")
    assert np.abs(result["quantiles"] - exact).max() <= 2.5
    assert list(zip(result["top_destinations"], result["top_visits"])) == list(visits.items())
    assert result["distinct_day_and_destination"] == pytest.approx(table.groupby(["day", "dest"]).ngroups, rel=0.092)


@pytest.mark.parametrize("count", [100, 3000])
def test_the_sketch_has_its_stated_error(count):
    analytics = example("analytics")
    draws = np.random.default_rng(0).integers(0, 2**63, (30, count)).astype(np.uint64)
    errors = np.array([analytics.count_distinct(analytics.sketch(items)) / count - 1 for items in draws])
    assert np.sqrt(np.mean(errors**2)) < 1.3 * 1.04 / np.sqrt(analytics.REGISTERS)


def test_kmeans_is_lloyds_algorithm_in_one_exchange_a_step():
    kmeans = example("kmeans", "sklearn")
    points = kmeans.load_digits().data
    centres = points[: kmeans.K]
    for _ in range(kmeans.STEPS):
        nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
        centres = np.array([points[nearest == k].mean(0) for k in range(kmeans.K)])
    found, inertias = kmeans.main(num_clients=5)
    np.testing.assert_allclose(found, centres)
    assert (np.diff(inertias) < 0).all()
    assert len(rw.compile(kmeans.cluster).stages) == kmeans.STEPS


def test_a_pytorch_model_learns():
    assert example("torch_model", "sklearn", "torch").main(rounds=8, num_clients=4) > 0.7


def test_a_character_model_learns_shakespeare():
    ours, bigrams = example("shakespeare").main(rounds=2)
    assert bigrams == pytest.approx(2.421, abs=1e-3)
    assert ours < 3.4  # Guessing has 4.2.
