"""Takes a bag of commands to a mesh, with what agents that lack its directory need."""

from collections.abc import Sequence

from bagflow.plan import Plan
from bagflow.remote import RemoteBag
from bagflow.session import Session
from bagflow.submit.serving import serve_home
from bagflow.uploads import Upload
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.client_pb2 import Append, BagStatus


class Courier:
    """Call `prepare` before anything else."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self._bag = RemoteBag(session, plan.spec)
        self._plan = plan

    async def prepare(self) -> None:
        serve_home(self._bag.session, self._bag.spec)

    def attach(self, task: Task) -> list[Upload]:
        """Add to a task the files that it names. It may block."""
        return []

    async def create(self) -> None:
        await self._bag.ask(self._plan.uploads, create=self._plan.spec, first_try=True)

    async def append(self, append: Append, uploads: Sequence[Upload]) -> BagStatus:
        return (await self._bag.ask(uploads, append=append)).status
