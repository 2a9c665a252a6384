"""`snakemake --executor bagflow`. Snakemake finds this package by its name, and imports it whenever it starts."""

from dataclasses import dataclass, field
from typing import Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_bagflow.executor import Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """Each field is an option, such as `--bagflow-connect`. Snakemake's parser understands only `Optional`."""

    connect: Optional[str] = field(  # noqa: UP045
        default=None,
        metadata={
            "help": "Any agent of a mesh. The default is BAGFLOW_CONNECT, or else a temporary agent on this machine.",
            "metavar": "HOST:PORT",
        },
    )
    require: Optional[str] = field(  # noqa: UP045
        default=None,
        metadata={"help": "Use only the agents that have these labels.", "metavar": "K=V[,K=V]"},
    )


# bagflow shows each job the user's files, packages and variables, so Snakemake has nothing to deploy.
common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)
