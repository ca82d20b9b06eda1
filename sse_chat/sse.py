"""A general-purpose parser and serializer for server-sent events, conforming to the WHATWG HTML standard."""

from ._framing.event_stream import ServerSentEvent, decode, encode

__all__ = ["ServerSentEvent", "decode", "encode"]
