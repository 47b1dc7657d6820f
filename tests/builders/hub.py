"""A stand-in for the Hugging Face hub on loopback, whose repositories can move on."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

# `datasets` would ask a second host about a data set.
COMMAND = "import datasets.config as c; c.USE_PARQUET_EXPORT = False; from tiller.cli import main; main()"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.main, self.commits, self.fetched = cache, {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, repository, folder):
        """A data set's name begins with `datasets/`."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.main[repository], self.commits[commit] = commit, files
        return commit

    def tiller(self, *arguments, status=0, offline=False):
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environment |= {"HF_HOME": str(self.cache), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        environment |= {
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path).replace("/api/models/", "/api/")
        asked = re.fullmatch(
            r"(/api)?/((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?", path
        )
        if not asked or asked[2] not in self.server.main:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        _, repository, kind, revision, name = asked.groups()
        commit = self.server.main[repository] if revision in (None, "main") else revision
        if commit not in self.server.commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        entries = [
            {"type": "file", "path": each, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for each, content in files.items()
        ]
        if kind == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer(200, json.dumps([each for each in entries if each["path"] in wanted]).encode(), headers)
        if name and (kind == "tree" or name not in files):
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            self.server.fetched.append(name)
            return self.answer(200, files[name], headers | {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'})
        return self.answer(
            200, json.dumps(entries if kind == "tree" else {"id": repository, "sha": commit}).encode(), headers
        )

    do_HEAD = do_POST = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
