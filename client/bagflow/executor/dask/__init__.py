"""A scheduler for Dask. Only `Executor.get` and `Executor.persist` import it, so Dask stays optional."""
