"""Lets Tinker SDK 0.43 drive SkyRL 0.4. The numbers and bytes are SkyRL's; the export replies are ours."""

import io
import json
import tarfile
import urllib.error
import urllib.request

from tinker.proto import tinker_public_pb2 as proto


class Proxy:
    def __init__(self, upstream, store):
        self.upstream, self.store = upstream, store
        self.model_ids, self.exports = {}, set()
        #: When false, the export route gives SkyRL's own 404.
        self.translates_export = True
        #: A planted fault: every load takes the weights alone, whatever the client asked for.
        self.drops_optimizer = False

    def send(self, route, body=None, content_type="application/json", accept="*/*", follow=True, method=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(
            self.upstream + route, data, {"Content-Type": content_type, "Accept": accept}, method=method
        )
        redirects = urllib.request.HTTPRedirectHandler()
        if not follow:
            redirects.redirect_request = lambda *_: None
        try:
            response = urllib.request.build_opener(redirects).open(request, timeout=600)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            headers = {
                name: response.headers[name]
                for name in ("Content-Type", "Location")
                if response.headers[name]
            }
            return response.read(), response.status, headers

    def call(self, name, body):
        content, status, _ = self.send(f"/api/v1/{name}", body)
        assert status == 200, content
        return json.loads(content)

    def create_for_loading(self, body):
        info = self.call("weights_info", {"tinker_path": body["path"]})
        config = {
            "session_id": body["session_id"],
            "base_model": info["base_model"],
            "lora_config": {"rank": info["lora_rank"]},
        }
        created = self.call("create_model", config)
        self.call("retrieve_future", {"request_id": created["request_id"]})
        self.model_ids[f"{body['session_id']}:train:{body['model_seq_id']}"] = created["model_id"]
        return created["model_id"]

    def export_urls(self, route):
        archive, status, _ = self.send(
            route.replace("external_weights/", "").replace("external_weights_urls", "archive")
        )
        assert status == 200, archive
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            urls = {
                each.name: self.store.put(each.name, files.extractfile(each).read())
                for each in files
                if each.isfile()
            }
        return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}

    def handle(self, request):
        route, name, body = request.route, request.route.rpartition("/")[2], None
        if name == "finish":
            return request.reply({})
        if request.command == "DELETE":
            route = route.replace("/external_weights/", "/sampler_weights/")
            return request.reply(*self.send(route, method="DELETE"))
        if name == "external_weights_urls":
            return request.reply(self.export_urls(route))
        if name == "forward_backward":
            message = proto.ForwardBackwardRequest.FromString(request.body)
            message.model_id = self.model_ids.get(message.model_id, message.model_id)
            return request.reply(
                *self.send(route, message.SerializeToString(), request.headers["Content-Type"])
            )
        if request.command == "POST":
            body = json.loads(request.body or "{}")
            if name == "load_weights" and not body.get("model_id"):
                body["model_id"] = self.create_for_loading(body)
            if name == "load_weights" and self.drops_optimizer:
                body["optimizer"] = False
            if body.get("model_id") in self.model_ids:
                body["model_id"] = self.model_ids[body["model_id"]]
        if name == "save_weights_external" and self.translates_export:
            future = self.call(
                "save_weights_for_sampler", {"model_id": body["model_id"], "path": body["path"]}
            )
            self.exports.add(future["request_id"])
            return request.reply(future)
        content, status, headers = self.send(
            route, body, accept=request.headers["Accept"] or "*/*", follow=False
        )
        if status == 200 and name == "asample":
            future = json.loads(content)
            return request.reply(
                future
                | {"sample_sequence_ids": [f"{future['request_id']}:{n}" for n in range(body["num_samples"])]}
            )
        if status == 200 and name == "retrieve_future" and body["request_id"] in self.exports:
            run, checkpoint = json.loads(content)["path"].removeprefix("tinker://").split("/", 1)
            return request.reply({"path": f"tinker://{run}/external_weights/{checkpoint.rpartition('/')[2]}"})
        return request.reply(content, status, headers)
