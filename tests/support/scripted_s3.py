"""Enough of S3 on loopback to give the refusals that a real one is hard to talk into."""

import http.server
import re
import threading


class ScriptedS3(http.server.ThreadingHTTPServer):
    """It keeps nothing. `refusals` has a status and a code by action, such as "list"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refusals = {}
        self.variables = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "cukiln",
            "AWS_SECRET_ACCESS_KEY": "hunter2",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if "list-type" in self.path:
            self._answer("list", 200, "<ListBucketResult></ListBucketResult>")
        else:
            self._answer("read", 404, _error("NoSuchKey"))

    def do_PUT(self):
        self._body()
        self._answer("write", 200, "")

    def do_POST(self):
        key = re.search("<Key>.*</Key>", self._body())[0]
        self._answer("delete", 200, f"<DeleteResult><Deleted>{key}</Deleted></DeleteResult>")

    def log_message(self, *_):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"])).decode("latin-1")

    def _answer(self, action, status, body):
        if refusal := self.server.refusals.get(action):
            status, body = refusal[0], _error(refusal[1])
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


def _error(code):
    head = '<?xml version="1.0" encoding="UTF-8"?>'
    return f"{head}\n<Error><Code>{code}</Code><Message>No</Message></Error>"
