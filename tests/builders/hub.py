"""A stand-in for the Hugging Face hub on loopback, whose repositories can move on, and which takes uploads."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

# `datasets` would ask a second host about a data set.
COMMAND = "import datasets.config as c; c.USE_PARQUET_EXPORT = False; from tiller.cli import main; main()"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.main, self.commits, self.fetched = cache, {}, {}, []
        self.private = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, repository, folder):
        """A data set's name begins with `datasets/`."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.commit(repository, files)

    def commit(self, repository, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.main[repository], self.commits[commit] = commit, files
        return commit

    @contextmanager
    def in_this_process(self, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", "of-the-stand-in")
        chosen = {"ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": False}
        for name, value in (chosen | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        with self:
            yield self
            self.shutdown()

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
        about = {"id": repository, "sha": commit, "private": repository in self.server.private}
        return self.answer(200, json.dumps(entries if kind == "tree" else about).encode(), headers)

    do_HEAD = do_GET

    def do_POST(self):
        if "/paths-info/" in self.path:
            return self.do_GET()
        hub, body, reply = self.server, self.rfile.read(int(self.headers["Content-Length"])), {}
        address = f"http://127.0.0.1:{hub.server_port}"
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.commit(repository := f"{asked['organization']}/{asked['name']}", {})
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(repository)
            reply = {"url": f"{address}/{repository}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]}
        elif asked := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = hub.commit(asked[1], {each["path"]: base64.b64decode(each["content"]) for each in files})
            reply = {"commitOid": commit, "commitUrl": f"{address}/{asked[1]}/commit/{commit}"}
        return self.answer(200, json.dumps(reply).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
