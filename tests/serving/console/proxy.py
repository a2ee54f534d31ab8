"""A reverse proxy that serves a host's management port under a path prefix."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/ops/ads%20host/"


@contextmanager
def web_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down or not self.path.startswith(PREFIX):
            return self.send_error(502 if self.server.down else 410)
        path, mark, query = self.path[len(PREFIX) - 1 :].partition("?")
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=240)) as connection:
            # Some proxies decode a path's slashes, and nginx by default names the host that it calls.
            headers = dict(self.headers) | {"Host": self.server.upstream}
            connection.request(self.command, path.replace("%2F", "/") + mark + query, body or None, headers)
            reply = connection.getresponse()
            self.send_response_only(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.read())

    do_GET = do_POST = do_PUT = do_DELETE = forward

    def handle(self):
        with suppress(ConnectionError):  # the page has been left
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def proxy_to(host):
    """While the server's `down` is set, it answers as if the host had stopped."""
    with web_server(_Forward) as server:
        server.upstream, server.down = host.addresses["management"], False
        yield server
