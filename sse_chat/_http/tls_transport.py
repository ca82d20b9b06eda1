"""TLS through memory buffers, so that one system call receives all the records that have arrived.

An `ssl.SSLSocket` makes two system calls for each record, and one more to learn that no record is left.
"""

import socket
import ssl

from urllib3.util.ssltransport import SSLTransport

_MAX_RECORD_BYTES = 16 * 1024
_SMALL_RECORD_BYTES = 448
"""The size of the first read of each record. It fits a typical token, and Python allocates it without `malloc`."""


class TlsTransport(SSLTransport):
    """The replacement for `ssl.SSLSocket` in the TLS contexts that this library creates."""

    def decrypt_records(self, ciphertext: bytes, plaintext_parts: list[bytes]) -> bool:
        """Decrypt the complete records in `ciphertext` and in the buffers, and append them to `plaintext_parts`.

        The caller passes the list so that it keeps the text that precedes an invalid record.

        Returns:
            Whether the peer has sent a close_notify alert.

        Raises:
            ssl.SSLError: A record is invalid.
        """
        incoming = self.incoming
        read_record = self.sslobj.read
        incoming.write(ciphertext)
        try:
            while plaintext := read_record(_SMALL_RECORD_BYTES):
                plaintext_parts.append(plaintext)
                if len(plaintext) == _SMALL_RECORD_BYTES and self.sslobj.pending():
                    plaintext_parts.append(read_record(_MAX_RECORD_BYTES))
                if not incoming.pending:
                    return False
        except ssl.SSLWantReadError:  # the last record is incomplete, or is not application data
            return False
        return True


def wrap_socket(context: ssl.SSLContext, sock: socket.socket, server_hostname: str | None = None) -> TlsTransport:
    """Perform the handshake with `server_hostname` on `sock`. This function replaces `context.wrap_socket`."""
    return TlsTransport(sock, context, server_hostname)
