"""A real mosquitto on loopback, and a subscriber to all its topics."""

import contextlib
import datetime
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess

import paho.mqtt.client as paho
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.harness import PATIENCE_S, free_port, wait_until

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


class Mosquitto:
    """Anyone may use `port`. With a `password`, `tls_port` admits the user "lab", as localhost."""

    def __init__(self, root, password=None):
        self.port, self.tls_port = free_port(), free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.certificate = root / "broker.pem"
        self._config, self._process, self._subscribers = root / "mosquitto.conf", None, []
        lines = [f"user {getpass.getuser()}", "per_listener_settings true"]
        lines += [f"listener {self.port} 127.0.0.1", "allow_anonymous true"]
        if password:
            _write_certificate(self.certificate, root / "broker.key")
            subprocess.run(["mosquitto_passwd", "-c", "-b", root / "users", "lab", password], check=True)
            lines += [f"listener {self.tls_port} 127.0.0.1", f"password_file {root / 'users'}"]
            lines += [f"certfile {self.certificate}", f"keyfile {root / 'broker.key'}"]
        self._config.write_text("\n".join(lines) + "\n")

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening, "mosquitto")
        return self

    def _is_listening(self):
        assert self._process.poll() is None, "mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def subscribe(self):
        self._subscribers.append(Subscriber(self.port))
        return self._subscribers[-1]

    def close(self):
        while self._subscribers:
            self._subscribers.pop().close()
        if self._process:
            self._process.kill()
            self._process.wait(PATIENCE_S)


class Subscriber:
    def __init__(self, port):
        self.latest = {}  # by topic; None once it has been cleared
        self.retained = {}  # what the broker had at first
        self._client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self._client.on_message = self._receive
        self._client.connect("127.0.0.1", port)
        self._client.subscribe("#")
        self._client.loop_start()
        # It comes back behind the retained messages.
        self._client.publish("ready", "{}")
        wait_until(lambda: self.latest.pop("ready", None) == {}, "the subscription")

    def _receive(self, client, userdata, message):
        self.latest[message.topic] = json.loads(message.payload) if message.payload else None
        if message.retain:
            self.retained[message.topic] = self.latest[message.topic]

    def wait_for(self, topic, **fields):
        def matching():
            message = self.latest.get(topic)
            return message and all(message.get(name) == value for name, value in fields.items()) and message

        return wait_until(matching, f"{fields} on {topic}")

    def close(self):
        with contextlib.suppress(OSError):
            self._client.disconnect()
        self._client.loop_stop()


def _write_certificate(certificate_path, key_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    certificate_path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
