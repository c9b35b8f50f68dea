"""A bucket on loopback for what SeaweedFS cannot do: hold any key with any time, stall, use TLS, and act as a proxy."""

import hashlib
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects = {}
        self.stalls = []  # for the next requests: the part, "head" or "body", that never arrives
        self.closing = threading.Event()

    def put(self, key, content, age_s=0):
        self.objects[key] = content, time.time() - age_s

    def listing(self, query):
        prefix = query.get("prefix", "")
        entries = {}
        for key, (content, modified) in sorted(self.objects.items()):
            if not key.startswith(prefix) or key <= query.get("start-after", ""):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                entries[f"{name}/"] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            else:
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{_etag(content)}</ETag>"
                    f"<LastModified>{datetime.fromtimestamp(modified, UTC).isoformat()}</LastModified></Contents>"
                )
        by_kind = sorted(entries.values(), key=lambda entry: entry.startswith("<CommonPrefixes>"))
        return f"<ListBucketResult>{''.join(by_kind)}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stall = self.server.stalls.pop(0) if self.server.stalls else None
        if stall != "head":
            body = self.do_HEAD()
        if stall:
            self.server.closing.wait()
        else:
            self.wfile.write(body)

    def do_HEAD(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/models").removeprefix("/")
        headers = {}
        if not key:
            status, body = 200, self.server.listing(dict(parse_qsl(url.query)))
        elif key in self.server.objects:
            body, modified = self.server.objects[key]
            status = 206 if "Range" in self.headers else 200  # every object is one piece
            headers = {
                "ETag": _etag(body),
                "Last-Modified": formatdate(modified, usegmt=True),
                "Content-Range": f"bytes 0-{len(body) - 1}/{len(body)}",
            }
        else:
            status, body = 404, b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


def _etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


@contextmanager
def scripted_bucket(tls=None):
    with Bucket() as bucket:
        if tls:
            bucket.socket = tls.wrap_socket(bucket.socket, server_side=True)
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.closing.set()
            bucket.shutdown()
