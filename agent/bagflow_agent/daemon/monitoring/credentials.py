"""The files that go with `--mqtt`: the broker's password, and who signed its certificate."""

import ssl
from pathlib import Path

from bagflow_common.config.broker import MAX_CHARACTERS, Broker
from bagflow_common.config.files import read_text
from bagflow_common.errors import BadInput
from bagflow_common.settings import AgentSettings


def password_for(broker: Broker, settings: AgentSettings) -> str | None:
    if (path := settings.mqtt_password_file) is None:
        return broker.password
    if broker.password or not broker.username:
        raise BadInput("--mqtt-password-file needs a URL with a user and no password, like mqtts://USER@HOST")
    try:
        password = read_text(Path(path))
    except BadInput as error:
        raise BadInput(f"--mqtt-password-file: {error}") from None
    if len(password) >= MAX_CHARACTERS or not (password := password.strip()) or "\n" in password or "\0" in password:
        raise BadInput(f"--mqtt-password-file: {path} must be one line of UTF-8, under {MAX_CHARACTERS:,} characters")
    return password


def tls_for(broker: Broker, settings: AgentSettings) -> ssl.SSLContext | None:
    path = settings.mqtt_ca_file
    if path and not broker.has_tls:
        raise BadInput("--mqtt-ca-file needs a URL that starts with mqtts://")
    try:
        return ssl.create_default_context(cafile=path) if broker.has_tls else None
    except ssl.SSLError:
        raise BadInput(f"--mqtt-ca-file: {path} holds no certificate in PEM form") from None
    except OSError as error:
        raise BadInput(f"--mqtt-ca-file: cannot read {path}: {error.strerror}") from None
