"""TLS with Python's own client, which can be made to misbehave."""

import socket
import ssl
import subprocess
from urllib.parse import urlsplit

from conftest import TIMEOUT


def test_a_broken_record_on_a_connection_with_output_waiting_ends_only_that(start, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    broker = start("millrace.tls.cert=cert", "millrace.tls.key=key")
    url, context = urlsplit(broker.traffic), ssl.create_default_context(cafile=tmp_path / "cert")
    for _ in range(50):
        plain = socket.create_connection((url.hostname, url.port), TIMEOUT)
        with plain.dup() as beneath, context.wrap_socket(plain, server_hostname=url.hostname) as secure:
            # More than one read takes, so that the answers to the first are waiting at the second.
            beneath.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            secure.sendall(b"GET /nothing HTTP/1.1\r\nHost: a\r\nX: %s\r\n\r\n" % (b"x" * 1000) * 70)
            beneath.sendall(b"\x17\x03\x03\x00\x20" + bytes(32))
            beneath.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
            try:
                while beneath.recv(1 << 16):
                    pass
            except ConnectionResetError:
                pass
    broker.stop()
