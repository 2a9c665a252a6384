"""A graph of calls: fit a line to data that never come to this process.

Run it as it is for a temporary local agent, or with BAGFLOW_CONNECT=HOST:PORT for a mesh.
"""

import numpy as np

import bagflow


def measure(seed: int) -> np.ndarray:
    """Rows of 1, x and y, where y is about 2 + 3x."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(0, 1, 100_000)
    return np.column_stack([np.ones_like(x), x, 2 + 3 * x + generator.normal(0, 0.1, len(x))])


def products(rows: np.ndarray) -> np.ndarray:
    return rows.T @ rows


def fit(parts: list[np.ndarray]) -> np.ndarray:
    total = np.sum(parts, axis=0)
    return np.linalg.solve(total[:2, :2], total[:2, 2])


def worst_error(rows: np.ndarray, line: np.ndarray) -> float:
    return float(np.abs(rows[:, :2] @ line - rows[:, 2]).max())


with bagflow.Executor() as pool:
    blocks = [pool.submit(measure, seed) for seed in range(8)]
    line = pool.options(memory="100M", timeout="1m").submit(fit, [pool.submit(products, block) for block in blocks])
    error = pool.submit(max, [pool.submit(worst_error, block, line) for block in blocks])
    del blocks  # each is freed as soon as its two readers are done
    intercept, slope = line.result()
    print(f"y = {intercept:.1f} + {slope:.1f}x, and no point is off by more than {error.result():.1f}")
