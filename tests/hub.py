"""A small Hugging Face Hub on loopback: repositories, commits, and large files through LFS."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager

from flask import Flask, Response, request
from werkzeug.serving import make_server

TOKEN = "hf_madeUpForTheTests"
_LARGE = (".safetensors",)


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    """`repos` has each one's files. `on_upload` is called as a large file has arrived."""

    def __init__(self):
        self.repos, self.private, self.large, self.uploads = {}, {}, {}, []
        self.on_upload = lambda: None

    def head(self, repo):
        return git_hash(repr(sorted(self.repos[repo].items())).encode())

    @contextmanager
    def running(self):
        server = make_server("127.0.0.1", 0, self._app(), threaded=True)
        self.url = f"http://127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            server.shutdown()

    def _app(self):
        app, api = Flask("hub"), "/api/models/<org>/<name>"

        @app.before_request
        def check():
            if (
                request.headers.get("Authorization") != f"Bearer {TOKEN}"
                and "/lfs/" not in request.path
            ):
                return {"error": f"Invalid: {request.headers.get('Authorization')}"}, 401
            args = request.view_args or {}
            if "org" in args and (repo := "{org}/{name}".format(**args)) not in self.repos:
                return {"error": f"{repo} not found"}, 404, {"X-Error-Code": "RepoNotFound"}
            return None

        app.get("/api/whoami-v2", endpoint="who")(lambda: {"name": "org"})
        app.post("/api/validate-yaml", endpoint="yaml")(dict)

        @app.post("/api/repos/create")
        def create():
            repo = "{organization}/{name}".format(**request.json)
            self.repos.setdefault(repo, {".gitattributes": b"*.safetensors filter=lfs"})
            self.private[repo] = request.json.get("visibility") == "private"
            return {"url": f"{self.url}/{repo}"}

        @app.get(api)
        def info(org, name):
            return {"id": f"{org}/{name}", "sha": self.head(f"{org}/{name}")}

        @app.get(f"{api}/tree/<revision>")
        def tree(org, name, revision):
            def entry(path, data):
                lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
                own = {"oid": "0", "lfs": lfs} if path.endswith(_LARGE) else {"oid": git_hash(data)}
                return {"type": "file", "path": path, "size": len(data)} | own

            return [entry(*one) for one in self.repos[f"{org}/{name}"].items()]

        @app.get("/<org>/<name>/resolve/<revision>/<path:path>")
        def download(org, name, revision, path):
            data = self.repos[f"{org}/{name}"][path]
            return Response(data, headers={"ETag": git_hash(data), "X-Repo-Commit": revision})

        @app.post(f"{api}/preupload/main")
        def modes(org, name):
            paths = (one["path"] for one in request.json["files"])
            kinds = {path: "lfs" if path.endswith(_LARGE) else "regular" for path in paths}
            return {
                "files": [
                    {"path": p, "uploadMode": k, "shouldIgnore": False} for p, k in kinds.items()
                ]
            }

        @app.post("/<path:repo>/info/lfs/objects/batch")
        def batch(repo):
            objects = json.loads(request.data)["objects"]
            for one in (one for one in objects if one["oid"] not in self.large):
                one["actions"] = {"upload": {"href": f"{self.url}/lfs/{one['oid']}"}}
            return {"objects": objects}

        @app.put("/lfs/<oid>")
        def upload(oid):
            data = request.get_data()
            assert hashlib.sha256(data).hexdigest() == oid
            self.large[oid] = data
            self.uploads.append(oid)
            self.on_upload()
            return ""

        @app.post(f"{api}/commit/main")
        def commit(org, name):
            repo, (header, *changes) = f"{org}/{name}", map(json.loads, request.data.splitlines())
            if header["value"]["parentCommit"] != self.head(repo):
                return {"error": "A commit has happened since"}, 412
            files = dict(self.repos[repo])
            for kind, one in ((change["key"], change["value"]) for change in changes):
                if kind == "deletedFile":
                    del files[one["path"]]
                else:
                    is_large = kind == "lfsFile"
                    data = self.large[one["oid"]] if is_large else base64.b64decode(one["content"])
                    files[one["path"]] = data
            self.repos[repo] = files
            return {"commitUrl": f"{self.url}/{repo}/commit/1", "commitOid": self.head(repo)}

        return app
