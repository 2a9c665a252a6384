"""Dask's data frames and arrays on a mesh. Only the `with` line is new. It needs `pip install 'dask[dataframe]'`.

Run it as it is for a temporary local agent, or with BAGFLOW_CONNECT=HOST:PORT for a mesh.
"""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

import bagflow

STATIONS = {"coast": 14.0, "hills": 9.0, "valley": 12.0}  # their mean temperatures


def readings(year: int) -> pd.DataFrame:
    generator = np.random.default_rng(year)
    station = pd.Series(generator.choice(list(STATIONS), 50_000))
    return pd.DataFrame({"station": station, "celsius": generator.normal(station.map(STATIONS), 5)})


with bagflow.Executor() as pool, dask.config.set(scheduler=pool.get):
    frame = dd.from_map(readings, range(2000, 2012)).persist()  # the partitions stay on the mesh
    for station, celsius in frame.groupby("station").celsius.median().compute().sort_index().items():
        print(f"{station}: {celsius:.0f}")
    values = frame.celsius.to_dask_array(lengths=True)
    print(f"{(abs(values - values.mean()) > 2 * values.std()).mean().compute():.0%} are far from the mean")
