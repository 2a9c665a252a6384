"""The providers, by the names that users and launch records give them."""

import contextlib

from bagflow.deploy.providers.base import Provider, ProviderError
from bagflow.deploy.providers.local import LocalProvider
from bagflow.deploy.providers.ray import RayProvider
from bagflow.deploy.providers.slurm import SlurmProvider
from bagflow.deploy.providers.ssh import SshProvider


class Providers(contextlib.ExitStack):
    """One of each provider for a command. Leaving the context ends their helper processes."""

    def __init__(self) -> None:
        super().__init__()
        self.ray = self.enter_context(contextlib.closing(RayProvider()))
        ssh = self.enter_context(contextlib.closing(SshProvider()))
        self._by_name: dict[str, Provider] = {
            "local": LocalProvider(),
            "ssh": ssh,
            "slurm": SlurmProvider(),
            "ray": self.ray,
        }

    def __getitem__(self, name: str) -> Provider:
        if name not in self._by_name:
            raise ProviderError(f"this release of bagflow has no provider {name!r}")
        return self._by_name[name]
