"""Tests of `TlsTransport`, which decrypts TLS records from a memory buffer."""

import ssl
from contextlib import contextmanager

import pytest
import trustme

from sse_chat import NetworkError, TruncatedError
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Pause, Reply

from ...support.calls import NO_RETRY, STOP_EVENTS, RecordingCallback, encode_chunk, run_stream
from ...support.network import TcpServer
from ...support.programs import posix_only, run_python

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
INVALID_RECORD = b"\x17\x03\x03\x00\x20" + bytes(32)


@pytest.fixture(scope="module")
def certificate_authority():
    return trustme.CA()


@contextmanager
def serve_tls_records(authority, plaintexts, *, suffix=b"", write_size=1 << 20, hostname="127.0.0.1"):
    """Yield a provider whose server sends each of `plaintexts` in separate records, followed by the raw `suffix`.

    `authority` issues the server's certificate for `hostname`. Each write has at most `write_size` bytes.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(hostname).configure_cert(context)

    def handle_connection(sock):
        incoming = ssl.MemoryBIO()
        outgoing = ssl.MemoryBIO()
        tls_object = context.wrap_bio(incoming, outgoing, server_side=True)
        while data := sock.recv(65536):
            incoming.write(data)
            try:
                tls_object.read(65536)
                break
            except ssl.SSLWantReadError:
                sock.sendall(outgoing.read())
        for plaintext in (RESPONSE_HEAD, *plaintexts):
            while plaintext:
                plaintext = plaintext[tls_object.write(plaintext) :]
        ciphertext = outgoing.read() + suffix
        for offset in range(0, len(ciphertext), write_size):
            sock.sendall(ciphertext[offset : offset + write_size])

    with TcpServer(handle_connection) as server, authority.cert_pem.tempfile() as ca_path:
        yield OpenAICompatible("m", base_url=f"https://127.0.0.1:{server.port}/v1", verify=ca_path, retry=NO_RETRY)


def encode_record(record_size):
    """Return a content delta whose event has exactly `record_size` bytes, and its text."""
    text = "x" * (record_size - len(encode_chunk("")))
    return encode_chunk(text).encode(), text


@pytest.mark.parametrize("write_size", [7, 1000, 1 << 20])
def test_tls_stream_with_records_around_buffer_sizes_delivers_all_deltas(certificate_authority, write_size):
    records = [encode_record(size) for size in (100, 447, 448, 449, 448, 896, 16383, 16384, 16385, 70_000)]
    plaintexts = [*(plaintext for plaintext, _ in records), STOP_EVENTS.encode()]
    recorder = RecordingCallback()
    with serve_tls_records(certificate_authority, plaintexts, write_size=write_size) as provider:
        _, error = run_stream(provider, recorder)
    assert error is None
    assert recorder.get_values("content") == [text for _, text in records]


@pytest.mark.parametrize(
    ("suffix", "error_class"), [(INVALID_RECORD, NetworkError), (INVALID_RECORD[:9], TruncatedError)]
)
def test_tls_stream_with_invalid_last_record_fails_with_earlier_text(certificate_authority, suffix, error_class):
    plaintexts = [encode_chunk("a").encode(), encode_chunk("b").encode()]
    with serve_tls_records(certificate_authority, plaintexts, suffix=suffix) as provider:
        result, error = run_stream(provider)
    assert type(error) is error_class
    assert result.content == "ab"


def test_tls_connection_with_certificate_for_other_host_raises_network_error(certificate_authority):
    with serve_tls_records(certificate_authority, [STOP_EVENTS.encode()], hostname="other.test") as provider:
        _, error = run_stream(provider)
    assert type(error) is NetworkError
    assert "mismatch" in str(error)


@pytest.mark.parametrize("has_own_context", [False, True])
def test_tls_calls_with_large_bodies_reuse_one_connection(serve, has_own_context):
    server = serve(Reply("a", Pause(0.01), "b" * 300_000), tls=True)
    verify = ssl.create_default_context(cafile=server.ca_file) if has_own_context else server.ca_file
    provider = server.provider(verify=verify)
    for _ in range(2):
        assert "".join(provider.stream("q" * 300_000)) == "a" + "b" * 300_000
    assert len({request.connection for request in server.requests}) == 1


@posix_only
def test_tls_stream_under_gevent_returns_content(serve):
    server = serve(Reply("a", Pause(0.01), "b"), tls=True)
    script = """
        from gevent import monkey
        monkey.patch_all()
        import sys
        from sse_chat.providers import OpenAICompatible
        print("".join(OpenAICompatible("m", base_url=sys.argv[1], verify=sys.argv[2]).stream("hi")))
    """
    assert run_python(script, server.url, server.ca_file) == "ab"
