"""A relay on loopback that can misbehave, or act as an HTTP proxy."""

import contextlib
import re
import socket
import socketserver
import threading
import time

_CUT_AFTER_BYTES = 1500


def unused_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Relay(socketserver.ThreadingTCPServer):
    """`fault` is None, "refuse", "stall", "cut", "corrupt", "garbage" or "gateway"."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = ("127.0.0.1", int(port))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault = None
        self.refused_path = None
        self.slow_path = self.stalled_path = None
        self.delay = 0  # before each request
        self.longest_reply = None  # in seconds; then the connection is cut
        self.edit_reply = None  # a function that changes each piece of a reply
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def paths(self):
        return [request.split()[1].decode() for request in self.requests]


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with contextlib.suppress(OSError), socket.create_connection(relay.upstream) as upstream:
            threading.Thread(target=self._pass_replies, args=(upstream,), daemon=True).start()
            while data := self._next_request():
                if re.match(rb"(GET|POST) \S+ HTTP/1", data):
                    relay.requests.append(data)
                    is_slow = relay.slow_path and relay.slow_path in data
                    time.sleep(1 if is_slow else relay.delay)
                    self.request.settimeout(relay.longest_reply)
                    data = re.sub(rb"^(\w+ )http://[^/]+", rb"\1", data)
                # A probe's reply is too short to spoil, and would end the outage.
                is_spared = relay.fault in ("cut", "corrupt") and data.startswith(b"GET /healthz")
                is_refused = relay.refused_path and relay.refused_path in data
                if relay.fault == "refuse" or is_spared or is_refused:
                    break
                if relay.fault == "garbage":
                    self.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>")
                elif relay.fault == "gateway":
                    self.request.sendall(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
                elif relay.fault != "stall" and not (
                    relay.stalled_path and relay.stalled_path in data
                ):
                    upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def _next_request(self):
        with contextlib.suppress(TimeoutError):
            return self.request.recv(1 << 16)
        return b""

    def _pass_replies(self, upstream):
        with contextlib.suppress(OSError):
            while data := upstream.recv(1 << 20):
                if len(data) > _CUT_AFTER_BYTES and self.server.fault == "cut":
                    self.request.sendall(data[:_CUT_AFTER_BYTES])
                    break
                if len(data) > _CUT_AFTER_BYTES and self.server.fault == "corrupt":
                    data = data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]
                self.request.sendall((self.server.edit_reply or bytes)(data))
            self.request.shutdown(socket.SHUT_RDWR)
