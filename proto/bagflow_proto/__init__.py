"""The wire contract: the .proto files under v1/ and the code generated from them."""

PROTOCOL_VERSION = 2
