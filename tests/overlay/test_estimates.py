"""Latency filters and Vivaldi coordinates, against known round trips."""

import itertools
import random
import statistics

from bagflow_overlay.latency import RttFilter
from bagflow_overlay.vivaldi import Position
from overlay.virtual_mesh import plane


def test_three_slow_samples_do_not_move_the_median():
    rtt = RttFilter(0.01)
    for sample_s in (0.01, 2.0, 0.01, 3.0, 0.01, 1.0):
        rtt.add(sample_s)
    assert rtt.median_s == 0.01


def test_queues_do_not_raise_the_floor_but_a_longer_path_does():
    rtt = RttFilter(0.001)
    for sample_s in (0.008, 0.06, 0.02, 0.035, 0.012, 0.09, 0.03) * 2:
        rtt.add(sample_s)
    assert rtt.floor_s == 0.001
    for sample_s in (0.04, 0.042, 0.041, 0.04, 0.3, 0.043, 0.041):
        rtt.add(sample_s)
    assert rtt.floor_s == 0.04


def test_coordinates_predict_pairs_that_were_never_measured():
    rng = random.Random(0)
    agents = range(40)
    core_s, access_s = plane(len(agents)), [rng.uniform(0, 0.03) for _ in agents]
    rtts_s = {(a, b): core_s[a][b] + access_s[a] + access_s[b] for a, b in itertools.combinations(agents, 2)}
    measured = rng.sample(list(rtts_s), len(rtts_s) // 3)
    positions = [Position() for _ in agents]
    for pair in measured * 200:
        for one, other in (pair, pair[::-1]):
            positions[one] = positions[one].corrected(positions[other], rtts_s[pair] * rng.uniform(1, 1.05), rng)
    errors = [abs(positions[a].rtt_s(positions[b]) / rtts_s[a, b] - 1) for a, b in rtts_s.keys() - set(measured)]
    assert statistics.median(errors) < 0.08
