"""Snakemake's own tests for executors. They change their process's directory and signals, so they run apart."""

from snakemake.common import tests


class TestBagflow(tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "bagflow"

    def get_executor_settings(self):
        return None  # the mesh is in BAGFLOW_CONNECT
