"""A small server on 127.0.0.1 with the routes of `vllm serve` that we use, and with faults to order."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

from selftaught.reasoning import Batched, Request
from selftaught.reasoning.policy.model import Policy

SAMPLE, ADAPT, RELOAD = "/v1/completions", "/v1/load_lora_adapter", "/collective_rpc"
NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class StandIn(ThreadingHTTPServer):
    """`fault(route, body)` runs before each request. It may return a status and an answer, or `()` to hang up."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.url = str(folder), f"http://127.0.0.1:{self.server_port}"
        self.policy, self.lock, self.over = Policy(self.name), threading.Lock(), threading.Event()
        self.pretrained = {name: value.clone() for name, value in self.policy.model.state_dict().items()}
        self.fault, self.edit = lambda route, body: None, lambda answer: None
        self.key, self.context, self.has_labels, self.tempers, self.learns = None, 1024, True, True, True
        self.seen = []
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.over.set()
        self.shutdown()
        self.server_close()

    def restart(self):
        self.weights, self.adapters, self.label = self.pretrained, {}, "default"

    def count(self, route):
        return sum(each == route for each, _ in self.seen)

    def answer(self, route, body):
        match route:
            case "/v1/models":
                model = {"id": self.name, "root": self.name, "parent": None, "max_model_len": self.context}
                return 200, {"data": [model, *({"id": name, "parent": self.name} for name in self.adapters)]}
            case "/v1/completions" if body["model"] in (self.name, *self.adapters):
                return 200, self.sample(body)
            case "/v1/load_lora_adapter":
                assert body["lora_name"] not in self.adapters
                self.adapters[body["lora_name"]] = deltas(Path(body["lora_path"])) if self.learns else {}
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/collective_rpc":
                files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
                loaded = {name: value.clone() for file in files for name, value in load_file(file).items()}
                self.weights = self.weights | loaded if self.learns else self.weights
            case "/weight_info" if self.has_labels:
                return 200, {"weight_version": self.label}
            case "/update_weight_version" if self.has_labels:
                self.label = body["new_version"]
            case "/reset_prefix_cache":
                pass
            case _:
                return 404, {"error": {"message": "Not Found"}}
        return 200, {"success": True}

    @torch.no_grad()
    def sample(self, body):
        assert {name: body[name] for name in NEUTRAL} == NEUTRAL
        assert len(body["stop"]) <= 4
        assert body["temperature"] or body["n"] == 1
        policy, added, [prompt] = self.policy, self.adapters.get(body["model"], {}), body["prompt"]
        policy.model.load_state_dict({name: value + added.get(name, 0) for name, value in self.weights.items()})
        policy.end_tokens = set(body["stop_token_ids"])
        settings = (body[name] for name in ("n", "max_tokens", "temperature", "stop", "seed", "top_p"))
        choices = []
        for each in Batched().generate(policy, [Request(prompt, *settings)], lambda share: None)[0]:
            log_probs = each.log_probs if self.tempers else policy([(prompt, [each.tokens])], 1.0).log_probs.tolist()
            choices.append({"token_ids": each.tokens, "logprobs": {"token_logprobs": log_probs}})
        self.edit(answer := {"model": body["model"], "choices": choices})
        return answer


def deltas(folder):
    config, weights = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    scale = config["lora_alpha"] / config["r"]
    return {
        name.removeprefix("base_model.model.").replace(".lora_A", ""): scale
        * weights[name.replace("_A.", "_B.")]
        @ down
        for name, down in weights.items()
        if ".lora_A." in name
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        server.seen.append((self.path, body))
        if server.key and self.headers.get("Authorization") != f"Bearer {server.key}":
            result = 401, {"error": "Unauthorized"}
        elif (result := server.fault(self.path, body)) is None:
            with server.lock:
                result = server.answer(self.path, body)
        if result:
            self.send_response(result[0])
            self.end_headers()
            self.wfile.write(result[1] if isinstance(result[1], bytes) else json.dumps(result[1]).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass
