"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, for one bucket in memory."""

import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.lock = {}, {}, threading.Lock()
        self.generations, self.url = itertools.count(1), f"http://127.0.0.1:{self.server_port}"

    def environment(self):
        """Points every client here, and keeps each from looking for credentials."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }

    def describe(self, name):
        generation, data = self.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        about = {"kind": "storage#object", "bucket": "bucket", "name": name}
        return about | times | {"size": str(len(data)), "generation": str(generation)}

    def store(self, name, data):
        self.objects[name] = next(self.generations), data
        return 200, self.describe(name)

    def listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deep = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {prefix + name[len(prefix) :].partition("/")[0] + "/" for name in deep}
        items = [self.describe(name) for name in names if name not in deep]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self.answer(urlsplit(self.path), body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | dict(headers)).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, url, body):
        bucket, query = self.server, dict(parse_qsl(url.query))
        name = unquote(url.path.partition("/o/")[2]) or query.get("name", "")
        generation, data = bucket.objects.get(name, (0, None))
        if url.path.startswith("/batch"):
            names = re.findall(r"DELETE \S*/o/(\S+)", body.decode())
            found = [bucket.objects.pop(unquote(name), None) for name in names]
            parts = (f"--b\nContent-ID: <r+{i}>\n\nHTTP/1.1 200 OK\n\n" for i in range(len(found)))
            kind = "Content-Type", "multipart/mixed; boundary=b"
            return 200, f"{''.join(parts)}--b--".encode(), kind
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition failed"}}
        if self.command in ("POST", "PUT"):
            return self.upload(query, name, body)
        if not name:
            return bucket.listing(query) if url.path.endswith("/o") else (200, {"name": "bucket"})
        if data is None:
            return 404, {"error": {"code": 404, "message": "Not Found"}}
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b""
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        if query.get("alt") != "media":
            return 200, bucket.describe(name)
        stamp = "x-goog-generation", str(generation)
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, stamp
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        place = "Content-Range", f"bytes {start}-{end - 1}/{len(data)}"
        return 206, data[start:end], stamp, place

    def upload(self, query, name, body):
        bucket = self.server
        if "upload_id" in query:
            return bucket.store(bucket.uploads.pop(query["upload_id"]), body)
        if query["uploadType"] == "resumable":
            bucket.uploads[number := str(next(bucket.generations))] = json.loads(body)["name"]
            return 200, b"", ("Location", f"{bucket.url}/upload?upload_id={number}")
        if query["uploadType"] == "multipart":
            about, body = re.search(rb"(\{.*?\})\s+--.*?\n\n(.*)\n--", body, re.S).groups()
            name = json.loads(about)["name"]
        return bucket.store(name, body)

    def log_message(self, *_):
        pass
