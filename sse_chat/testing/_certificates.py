"""A temporary certificate authority for TLS servers on the loopback interface."""

import ssl
from pathlib import Path

from .._types.exceptions import ConfigError


def create_server_ssl_context(ca_file: Path) -> ssl.SSLContext:
    """Return a server SSLContext for 127.0.0.1 and localhost, and write the CA certificate to `ca_file`.

    Raises ConfigError if trustme is not installed.
    """
    try:
        import trustme
    except ImportError:
        raise ConfigError("a TLS test server requires trustme: install the extra sse-chat[testing]") from None
    certificate_authority = trustme.CA()
    certificate_authority.cert_pem.write_to_path(str(ca_file))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    return context
