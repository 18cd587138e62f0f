"""Enough of a Tinker server for the real SDK, with switches for the faults that real ones have."""

import itertools
import json

import numpy as np
from safetensors.numpy import save
from support import tar_of
from tinker.proto import tinker_public_pb2 as proto


def logprob(token):
    return -(token % 13) / 7 - 0.1


#: Each model has one trained number, `b`, and this is the state of its Adam before any step.
EMPTY_ADAM = {"m": 0.0, "v": 0.0, "steps": 0}


class FakeTinker:
    def __init__(self, store):
        self.store, self.calls, self.headers = store, [], []
        self.results, self.models, self.saved, self.gradients = {}, {}, {}, {}
        self.ids = itertools.count(1)
        self.can_export = True
        #: What /archive answers: a body and a status, or "redirect" for the real archive.
        self.archive = ({"detail": "Not Found"}, 404)
        self.deletion_status = 204
        self.stale_urls = 0
        self.initial_b = 0.0
        self.on_load = lambda model: model

    def called(self, name):
        return [body for call, body in self.calls if call == name]

    def handle(self, request):
        name = request.route.rpartition("/")[2]
        if name == "forward_backward":
            body = proto.ForwardBackwardRequest.FromString(request.body)
        else:
            body = json.loads(request.body or "{}") | {"route": request.route}
        self.calls.append((name, body))
        self.headers.append(request.headers)
        if request.command == "DELETE":
            if self.deletion_status == 204:
                del self.saved[self.path_in(request.route)]
            return request.reply(b"", self.deletion_status)
        if name == "archive":
            return request.reply(*self.archive_reply(body))
        try:
            answer = getattr(self, f"on_{name}")(body) if hasattr(self, f"on_{name}") else {}
        except KeyError:
            return request.reply({"detail": "Not Found"}, 404)
        # The SDK never closes the connection on which it fetches its config, and Python warns of that.
        headers = {"Connection": "close"} if name == "config" else {}
        if isinstance(answer, bytes):
            headers["Content-Type"] = "application/x-protobuf"
        return request.reply(answer, headers=headers)

    def future(self, result):
        self.results[request_id := str(next(self.ids))] = result
        return {"request_id": request_id}

    def on_retrieve_future(self, body):
        return self.results[body["request_id"]]

    def on_create_session(self, body):
        return {"type": "create_session", "session_id": f"session{next(self.ids)}"}

    def on_create_model(self, body):
        model_id = f"model{next(self.ids)}"
        self.models[model_id] = body["lora_config"] | {
            "base": body["base_model"],
            "b": self.initial_b,
            "drift": 0,
            **EMPTY_ADAM,
        }
        return self.future({"model_id": model_id})

    def on_get_info(self, body):
        return {
            "model_id": body["model_id"],
            "model_data": {"model_name": self.models[body["model_id"]]["base"]},
        }

    def on_weights_info(self, body):
        model = self.saved[body["tinker_path"]]
        return {"base_model": model["base"], "is_lora": True, "lora_rank": model["rank"]}

    def on_load_weights(self, body):
        self.models[f"{body['session_id']}:train:{body['model_seq_id']}"] = self.on_load(
            self.saved[body["path"]] | ({} if body["optimizer"] else EMPTY_ADAM)
        )
        return self.future({"path": body["path"]})

    def on_optim_step(self, body):
        model, gradient = self.models[body["model_id"]], self.gradients.pop(body["model_id"])
        adam, steps = body["adam_params"], model["steps"] + 1
        m = adam["beta1"] * model["m"] + (1 - adam["beta1"]) * gradient
        v = adam["beta2"] * model["v"] + (1 - adam["beta2"]) * gradient**2
        move = m / (1 - adam["beta1"] ** steps) / ((v / (1 - adam["beta2"] ** steps)) ** 0.5 + adam["eps"])
        b = model["b"] - adam["learning_rate"] * move
        self.models[body["model_id"]] = model | {"b": b, "m": m, "v": v, "steps": steps}
        return self.future({"metrics": {}})

    def keep(self, body, kind):
        path = f"tinker://{body['model_id']}/{kind}/{body['path']}"
        assert path not in self.saved
        self.saved[path] = self.models[body["model_id"]]
        return self.future({"path": path})

    def on_save_weights(self, body):
        return self.keep(body, "weights")

    def on_save_weights_for_sampler(self, body):
        return (
            self.keep(body, "sampler_weights")
            if body.get("path")
            else self.future({"sampling_session_id": "sampler"})
        )

    def on_save_weights_external(self, body):
        if not self.can_export:
            raise KeyError("save_weights_external")
        return self.keep(body, "external_weights")

    def path_in(self, route):
        run, _, checkpoint = route.split("/training_runs/")[1].partition("/checkpoints/")
        return f"tinker://{run}/{checkpoint}"

    def files(self, body):
        model = self.saved[self.path_in(body["route"].rpartition("/")[0])]
        a = np.random.default_rng(model["seed"]).random((model["rank"], 6), np.float32)
        tensors = {
            "q.lora_A.weight": a,
            "q.lora_B.weight": np.full((6, model["rank"]), model["b"], np.float32),
        }
        return {
            "adapter_model.safetensors": save(tensors),
            "adapter_config.json": b'{"r": %d}' % model["rank"],
        }

    def signed(self, files):
        self.store.signature, self.stale_urls = f"SECRET{next(self.ids)}", self.stale_urls - 1
        urls = {name: self.store.put(name, content) for name, content in files.items()}
        self.store.signature += "-expired" * (self.stale_urls >= 0)
        return urls

    def on_external_weights_urls(self, body):
        return {"urls": self.signed(self.files(body)), "expires": "2100-01-01T00:00:00Z"}

    def archive_reply(self, body):
        if self.archive != "redirect":
            return self.archive
        route = body["route"].replace("/checkpoints/", "/checkpoints/sampler_weights/")
        archive = tar_of(self.files({"route": route}), "w:gz")
        return b"", 302, {"Location": self.signed({"a.tar.gz": archive})["a.tar.gz"]}

    def on_forward_backward(self, request):
        assert all(
            set(datum.loss_fn_inputs) <= {"target_tokens", "weights", "logprobs", "advantages"}
            for datum in request.data
        )
        targets = [
            np.frombuffer(datum.loss_fn_inputs["target_tokens"].dense, np.int64) for datum in request.data
        ]
        model = self.models[request.model_id]
        rows = [(logprob(row) + model["drift"] + model["b"]).astype(np.float32) for row in targets]
        if not request.forward_only:
            name = "weights" if request.loss_fn == "cross_entropy" else "advantages"
            weights = [np.frombuffer(each.loss_fn_inputs[name].dense, np.float32) for each in request.data]
            gradient = -float(np.concatenate(weights).sum())
            self.gradients[request.model_id] = self.gradients.get(request.model_id, 0.0) + gradient
        offsets = np.cumsum([0, *(row.nbytes for row in rows)]).tobytes()
        field = proto.BatchedTensor(
            data=np.concatenate(rows).tobytes(), offsets=offsets, dtype=proto.DTYPE_FLOAT32
        )
        record = proto.ArrayRecord(fields={"logprobs": field}, num_datums=len(rows))
        output = proto.ForwardBackwardOutput(
            loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics={"loss:sum": 1.5}
        )
        return self.future(output.SerializeToString())

    def on_asample(self, body):
        rng, response = np.random.default_rng(body["sampling_params"].get("seed")), proto.SampleResponse()
        for _ in range(body["num_samples"]):
            tokens = rng.integers(300, 9000, rng.integers(2, 9), np.int32)
            logprobs = (logprob(tokens) + rng.normal(0, 0.01, len(tokens))).astype(np.float32)
            response.sequences.add(
                stop_reason=proto.STOP_REASON_LENGTH, tokens=tokens.tobytes(), logprobs=logprobs.tobytes()
            )
        if body.get("prompt_logprobs"):
            prompt = np.concatenate([chunk["tokens"] for chunk in body["prompt"]["chunks"]])
            response.prompt_logprobs = np.array([np.nan, *logprob(prompt[1:])], np.float32).tobytes()
        return self.future(response.SerializeToString()) | {
            "sample_sequence_ids": [f"s{next(self.ids)}" for _ in response.sequences]
        }
