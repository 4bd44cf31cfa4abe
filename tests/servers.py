"""A loopback HTTP server whose answers a test decides."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(answer):
    """Yields the URL and the requests so far.

    `answer(body)` returns JSON or bytes to send, or a status, or a status and headers.
    """
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(self)
            reply = answer(self.body)
            status, headers = (reply, {}) if isinstance(reply, int) else (200, {})
            if isinstance(reply, tuple):
                status, headers = reply
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            with contextlib.suppress(OSError):
                self.send_response(status)
                for header in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def chat_reply(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}
