"""A Hugging Face hub on loopback. Its answers are the ones that huggingface_hub's client tells apart."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_member"
STRANGERS_TOKEN = "hf_stranger"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """Has one model, `org/tiny`. `faults` says, by a file's name, how its next whole downloads go wrong."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.access = f"http://127.0.0.1:{self.server_port}", "public"
        self.revisions, self.faults, self.requests, self.downloads = {}, {}, [], []
        self.is_silent, self.has_stalled, self.has_closed = False, threading.Event(), threading.Event()

    def push(self, files, *names):
        commit = digest(repr(files).encode())
        self.revisions |= dict.fromkeys(["main", commit, *names], (commit, files))
        return commit

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.has_closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append(self.path)
        if hub.is_silent:
            return self.stall()
        route = r"(?:/api/models)?/(\w+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        model, kind, revision, name = map(unquote, re.fullmatch(route, urlsplit(self.path).path).groups())
        if token not in ("", TOKEN, STRANGERS_TOKEN):
            return self.send(401, X_Error_Message="Invalid credentials in Authorization header")
        if model != "org/tiny" or (hub.access == "private" and token != TOKEN):
            return self.send(404, X_Error_Code="RepoNotFound") if token else self.send(401)
        if revision not in hub.revisions:
            return self.send(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[revision]
        if kind == "revision":
            return self.send(200, json.dumps({"id": model, "sha": commit}).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": at, "size": len(data), "oid": digest(data)} for at, data in files.items()]
            return self.send(200, json.dumps(tree).encode())
        # A gated model's files are listed for anyone.
        if hub.access == "gated" and token != TOKEN:
            return self.send(403 if token else 401, X_Error_Code="GatedRepo")
        self.send_file(name, files[name], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        if self.command == "HEAD":
            return self.send(200, data, ETag=f'"{digest(data)}"', X_Repo_Commit=commit)
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.send(206, data[: int(part[1]) + 1])
        self.server.downloads.append(name)
        fault = (self.server.faults.get(name) or [None]).pop(0)
        if fault == "error page":
            return self.send(403, b"Request has expired")
        self.send(200, data[: len(data) // 2] if fault else data, Content_Length=len(data))
        if fault == "stall":
            self.stall()

    def stall(self):
        self.server.has_stalled.set()
        self.server.has_closed.wait()

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
