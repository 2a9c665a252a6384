"""Runs a bag's failed tasks again, on the files as they are now."""

from bagflow.remote import RemoteBag
from bagflow.submit.serving import serve_home
from bagflow_proto.v1.bag_pb2 import Retry
from bagflow_proto.v1.client_pb2 import BagStatus


async def retry_bag(bag: RemoteBag, retry: Retry) -> BagStatus:
    serve_home(bag.session, bag.spec)
    return (await bag.ask(retry=retry)).status
