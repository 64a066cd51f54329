"""A loopback file server that behaves as PyTorch's index and its CDN do, and fails on request."""

import base64
import contextlib
import io
import re
import socket
import struct
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

DENIED = b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>'


@dataclass
class Fault:
    """What to do instead of answering, for the next `times` requests whose path matches."""

    pattern: str
    times: int = 10**6
    status: int = 0
    headers: dict = field(default_factory=dict)
    cut: int | None = None  # close after that many bytes of the body
    stall: int | None = None  # go silent after that many, until `Server.release` is set
    drip: str = ""  # send the "headers" or the "body" a byte at a time
    hold: bool = False  # answer only once `Server.release` is set
    reset: bool = False
    content: Path | None = None  # sent in place of the file
    then: object = None  # called once the fault has struck


@dataclass
class Request:
    path: str
    target: str
    headers: dict


class Listener(ThreadingHTTPServer):
    request_queue_size = 128  # uv opens many connections at once, and each one refused would cost it a second


class Server:
    def __init__(self, files=None, tls=None):
        self.release = threading.Event()
        self.reset({} if files is None else files)
        self._free_at, self._mutex = 0.0, threading.Lock()
        self._httpd = Listener(("127.0.0.1", 0), Handler)
        self._httpd.owner, self._httpd.handle_error = self, lambda *_: None
        if tls:
            self._httpd.socket = tls.wrap_socket(self._httpd.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._httpd.server_port}"
        threading.Thread(target=self._httpd.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self, files):
        """Serve those files, with no faults and no requests so far."""
        self.release.set()
        self.release = threading.Event()
        self.files = files  # path: bytes, str or Path
        self.faults = []
        self.requests = []
        self.login = ""  # "user:password", if one is required
        self.ranges = self.validators = self.honours_if_range = True
        self.rate = 0  # bytes a second over all connections; 0 for no limit

    def close(self):
        self.release.set()
        self._httpd.shutdown()
        self._httpd.server_close()

    def fail(self, pattern, **how):
        self.faults.append(Fault(pattern, **how))

    def asked(self, pattern):
        return [request for request in self.requests if re.search(pattern, request.path)]

    def next_fault(self, path):
        with self._mutex:
            for fault in self.faults:
                if fault.times and re.search(fault.pattern, path):
                    fault.times -= 1
                    return fault
        return Fault("")

    def throttle(self, size):
        if self.rate:
            with self._mutex:
                self._free_at = due = max(self._free_at, time.monotonic() - 0.01) + size / self.rate
            time.sleep(max(0, due - time.monotonic()))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        server, raw = self.server.owner, urlsplit(self.path).path
        path = unquote(raw)
        server.requests.append(Request(path, self.path, dict(self.headers)))
        fault = server.next_fault(path)
        expected = "Basic " + base64.b64encode(server.login.encode()).decode()
        if fault.hold:
            server.release.wait(60)
        if fault.drip:
            self.drip(fault.drip)
        elif fault.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault.status:
            self.answer(fault.status, headers=fault.headers)
        elif server.login and self.headers.get("Authorization") != expected:
            self.answer(401, headers={"WWW-Authenticate": "Basic"})
        elif path not in server.files or "+" in raw or "Python-urllib" in self.headers.get("User-Agent", ""):
            self.answer(403, DENIED, {"Content-Type": "application/xml"})
        else:
            self.send_file(server, path, fault)

    do_HEAD = do_GET

    def drip(self, part):
        release = self.server.owner.release
        ending = {"headers": b"X-Padding: ", "body": b"\r\n"}[part]
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n" + ending)
        while not release.wait(0.02):
            self.wfile.write(b"x")

    def send_file(self, server, path, fault):
        content = fault.content or server.files[path]
        content = content.encode() if isinstance(content, str) else content
        on_disk = isinstance(content, Path)
        size = content.stat().st_size if on_disk else len(content)
        etag = f'"{content.stat().st_mtime_ns if on_disk else zlib.crc32(content):x}"'
        headers = {"Content-Type": "text/html" if path.endswith("/") else "application/octet-stream"}
        headers |= {"ETag": etag} if server.validators else {}
        headers |= {"Accept-Ranges": "bytes"} if server.ranges else {}
        start, end, status = 0, size, 200
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted and server.ranges and (self.headers.get("If-Range", etag) == etag or not server.honours_if_range):
            start = int(wanted[1]) if wanted[1] else max(0, size - int(wanted[2]))
            end, status = min(int(wanted[2]) + 1, size) if wanted[1] and wanted[2] else size, 206
            if start >= size:
                return self.answer(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.answer(status, headers=headers, length=end - start)
        if self.command == "HEAD":
            return
        stop = min(end, start + next((limit for limit in (fault.cut, fault.stall) if limit is not None), size))
        with content.open("rb") if on_disk else io.BytesIO(content) as file, contextlib.suppress(OSError):
            for offset in range(start, stop, 1 << 20):
                length = min(1 << 20, stop - offset)
                server.throttle(length)
                file.seek(offset)
                self.connection.sendfile(file, offset, length)
        if fault.then:
            fault.then()
        if fault.stall is not None:
            server.release.wait(60)
        self.close_connection = self.close_connection or stop < end


def page(links):
    """A simple-index page, sorted as text."""
    rows = (
        f'<a href="{link}">{unquote(urlsplit(link).path.rstrip("/").rpartition("/")[2])}</a><br/>\n'
        for link in sorted(links)
    )
    return f"<!DOCTYPE html>\n<html><body>\n{''.join(rows)}</body></html>\n"
