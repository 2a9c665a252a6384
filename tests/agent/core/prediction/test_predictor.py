import math
import random
import subprocess
import sys

import pytest

from bagflow_agent.core.prediction.predictor import Model, Predictor, check_forecast, traits_of
from bagflow_proto.v1.peer_pb2 import Forecast, Term


def trained(samples):
    predictor = Predictor()
    for values, input_bytes, seconds in samples:
        predictor.learn(traits_of(values, input_bytes), seconds)
    predictor.fit()
    check_forecast(predictor.forecast)
    return Model(predictor.forecast)


def test_a_power_law_is_learnt_from_its_first_few_short_tasks():
    model = trained(([b"%d" % size], 0, size**2) for size in range(1, 7))
    assert model.unit_s(traits_of([b"50"], 0)) == pytest.approx(2500, rel=0.2)


def test_names_and_input_sizes_both_count_and_a_seed_does_not():
    rng, cost = random.Random(1), {b"fast": 1, b"slow": 10}
    tasks = [(rng.choice(list(cost)), rng.randrange(1000, 9000)) for _ in range(200)]
    model = trained(
        ([name, b"%d" % seed], size, cost[name] * size / 1000 * rng.lognormvariate(0, 0.1))
        for seed, (name, size) in enumerate(tasks)
    )
    assert [term.trait for term in model.forecast.terms] == [0, 1]
    typical_s, high_s = model.guess(traits_of([b"slow", b"7"], 4000), speed=2)
    assert typical_s == pytest.approx(20, rel=0.05)
    assert high_s == pytest.approx(20 * math.exp(0.128), rel=0.07)  # the 90% quantile of the noise


def test_noise_is_not_taken_for_signal():
    rng = random.Random(2)
    bags = [[([b"%d" % n, b"%d" % (n % 5)], 0, rng.lognormvariate(0, 1)) for n in range(40)] for _ in range(100)]
    assert sum(bool(trained(bag).forecast.terms) for bag in bags) <= 2


@pytest.mark.filterwarnings("error")
def test_odd_values_give_finite_guesses():
    odd = [b"", b"nan", b"inf", b"-5", b"0", b"1e99", b"1e-320", b"\xff", b"9" * 5000]
    model = trained(([value], 0, 10.0**position) for position, value in enumerate(odd * 3))
    assert all(0 <= model.guess(traits_of([value], 0)).high_s < math.inf for value in odd)


def test_the_estimate_is_the_first_guess_and_the_timeout_the_limit():
    traits = traits_of([b"a"], 0)
    assert Model(Forecast()).guess(traits) is None
    assert Model(Forecast()).guess(traits, estimate_s=60) == (60, 60)
    assert Model(Forecast()).guess(traits, estimate_s=60, limit_s=9) == (9, 9)
    assert trained([([b"a"], 0, 1)]).guess(traits, estimate_s=60) == (1, 60)
    assert trained([([b"a"], 0, 1)] * 20).guess(traits, estimate_s=60).high_s < 1.1


@pytest.mark.parametrize(
    "fields", [{"base": math.nan}, {"margin": 1e9}, {"terms": [Term(slope=1)]}, {"terms": [Term(keys=[1])]}]
)
def test_a_malformed_forecast_is_refused(fields):
    with pytest.raises(ValueError, match="forecast"):
        check_forecast(Forecast(samples=1, **fields))


def test_tiny_or_equal_tasks_do_not_import_numpy():
    script = """
import sys
from bagflow_agent.sim.scenario import Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import simulate

for seconds_of in (lambda n: n / 1e5, lambda n: 5, lambda n: n):
    tasks = [TaskPlan(str(n), seconds_of(n), (b"%d" % n,)) for n in range(1, 200)]
    simulate(Scenario(example().matrix, example().agents[:2], tasks, ["n"]))
    print("numpy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split() == ["False"] * 2 + ["True"]
