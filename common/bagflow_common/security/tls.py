"""gRPC channels and servers under mutual TLS from the mesh key, and why a connection failed."""

import contextlib
import enum
import os
import re
from collections.abc import Iterator

import grpc
import grpc.aio

from bagflow_common.errors import BadInput
from bagflow_common.security.keys import MEMBER_NAME, Secret, identity_of
from bagflow_proto.limits import MAX_MESSAGE_BYTES

Server = grpc.aio.Server
LINKS_SERVICE = "bagflow.v1.Links"

_SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A ping waits behind bulk data, so the limit is generous. Links have their own, faster heartbeats.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]
_CHANNEL_OPTIONS = [
    ("grpc.ssl_target_name_override", MEMBER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),  # no DNS query for a TXT record
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
MAX_CONNECTIONS = 4096
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second agent would silently share the port
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_concurrent_streams", 256),
]


# gRPC reads these from the environment, once.
_START_VARIABLES = {
    "GRPC_VERBOSITY": "NONE",  # or it logs every failed handshake
    "GRPC_DNS_RESOLVER": "native",  # the system's, which knows every name that ssh does
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # or a client's forked child restarts gRPC's threads, which often crashes it
}
_has_started = False


@contextlib.contextmanager
def _starting_grpc() -> Iterator[None]:
    """Sets the variables for just the first use, since tasks must not inherit them."""
    global _has_started
    added = {} if _has_started else {name: value for name, value in _START_VARIABLES.items() if name not in os.environ}
    _has_started = True
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@_starting_grpc()
def open_channel(address: str, key: Secret, *, patience_s: float | None = None) -> grpc.aio.Channel:
    """A channel to HOST:PORT with its own connection. With `patience_s`, a peer that is silent so long is dead."""
    me = identity_of(key)
    credentials = grpc.ssl_channel_credentials(me.authority_pem, me.private_key_pem, me.certificate_pem)
    options = dict(_SHARED_OPTIONS + _CHANNEL_OPTIONS)
    if patience_s is not None:
        options["grpc.keepalive_time_ms"] = max(1000, int(patience_s * 250))
        options["grpc.keepalive_timeout_ms"] = options["grpc.http2.ping_timeout_ms"] = int(patience_s * 750)
    # With the scheme, a host that is called "unix" is still a host.
    return grpc.aio.secure_channel(f"dns:///{address}", credentials, list(options.items()))


@_starting_grpc()
def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=_SHARED_OPTIONS + _SERVER_OPTIONS)


def bind(server: grpc.aio.Server, address: str, key: Secret) -> int:
    """Returns the port. Raises BadInput if the address cannot be had."""
    me = identity_of(key)
    credentials = grpc.ssl_server_credentials(
        [(me.private_key_pem, me.certificate_pem)], me.authority_pem, require_client_auth=True
    )
    try:
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        raise BadInput(
            f"cannot listen on {address}: the port is in use or reserved, or the address is not this machine's"
        ) from None


class Trouble(enum.Enum):
    """Why a connection failed. Each value is the message for the user."""

    WRONG_KEY = "it has a different mesh key; every machine needs a copy of the same key file"
    CLOSED = "nothing listens there (connection refused); is the agent running, and on that port?"
    NOT_BAGFLOW = "what answers there is not a bagflow agent"
    UNKNOWN_HOST = "the host name is not known"
    NO_ROUTE = "there is no route to that host"
    SILENT = "it does not answer; a firewall may be in the way, or the machine is down"
    DROPPED = "the connection was closed"


# gRPC reports all of these as UNAVAILABLE, and only its text tells them apart. The first match counts.
_SYMPTOMS = [
    (Trouble.WRONG_KEY, "BAD_SIGNATURE|DECRYPT_ERROR|certificate signature failure"),
    (Trouble.CLOSED, "Connection refused"),
    (Trouble.NOT_BAGFLOW, "SSL_ERROR_SSL|TSI_PROTOCOL_FAILURE|CERTIFICATE_VERIFY|ALPN"),
    (Trouble.UNKNOWN_HOST, "DNS|resolv|lookup"),
    (Trouble.NO_ROUTE, "unreachable|No route"),
    (Trouble.SILENT, "timed out|timeout|deadline"),
]


def trouble_of(error: grpc.aio.AioRpcError) -> Trouble:
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return Trouble.NOT_BAGFLOW
    details = error.details() or ""
    return next((kind for kind, symptom in _SYMPTOMS if re.search(symptom, details, re.IGNORECASE)), Trouble.DROPPED)


async def ping(channel: grpc.aio.Channel, hello: bytes, timeout_s: float) -> bytes:
    call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{LINKS_SERVICE}/Ping")
    return await call(hello, timeout=timeout_s)


async def diagnose(address: str, key: Secret, timeout_s: float = 5.0) -> str:
    """A sentence on why no agent can be reached at the address, or "" if one can."""
    async with open_channel(address, key) as channel:
        try:
            await ping(channel, b"", timeout_s)
        except grpc.aio.AioRpcError as error:
            return f"cannot connect to {address}: {trouble_of(error).value}"
    return ""
