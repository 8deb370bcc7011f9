"""A stand-in for wandb's server on loopback: enough for the real client to start a run and log to it."""

import gzip
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusals = {}
        """By run id, the status and message with which it is refused."""
        self.asked_for = []
        self.rows = defaultdict(list)

    def delete(self, run_id, status):
        self.refusals[run_id] = status, f"run {run_id} was previously created and deleted; try a new run id"

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            run_id = path.split("/")[-2]
            if run_id in self.refusals:
                return self._refusal(run_id)
            history = (request.get("files") or {}).get("wandb-history.jsonl", {})
            self.rows[run_id] += map(json.loads, history.get("content", []))
            return 200, {}
        if "createRunFiles" in request.get("query", ""):
            return 403, {"errors": [{"message": "this server stores no files"}]}
        if "upsertBucket" not in request.get("query", ""):
            return 200, {"data": {}}
        if run_id := request["variables"].get("name"):
            self.asked_for.append(run_id)
        if run_id in self.refusals:
            return self._refusal(run_id)
        run = {"id": run_id, "name": run_id, "project": {"name": "project", "entity": {"name": "team"}}}
        return 200, {"data": {"upsertBucket": {"bucket": run}}}

    def _refusal(self, run_id):
        status, message = self.refusals[run_id]
        return status, {"errors": [{"message": message, "path": ["upsertBucket"]}], "data": {"upsertBucket": None}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        status, answer = self.server.answer(self.path, request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
