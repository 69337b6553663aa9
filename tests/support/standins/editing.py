"""Engines that fill in the middle, and have tokenizers that make a token of each byte.

llama-server's replies are those of build 9222, and vLLM's those of 0.35.0.
"""

from functools import partial

from tests.support import personas
from tests.support.engine import ScriptedEngine
from tests.support.standins import ollama, sglang, vllm
from tests.support.wires import Wire
from tests.support.wires.steps import Refuse, data


class InfillWire(Wire):
    def say(self, text):
        return data({"index": 0, "content": text, "tokens": [7], "stop": False})

    def end(self, end):
        counts = {"tokens_evaluated": end.input, "tokens_predicted": end.output}
        own = {"model": "/home/owner/m.gguf", "stop_type": "eos", "timings": {"prompt_n": 5}}
        return data({"index": 0, "content": "", "stop": True, **counts, **own})

    def error(self, message):
        return data({"error": {"code": 500, "message": message, "type": "server_error"}})


class LlamaCpp(personas.LlamaCpp):
    def dialect_of(self, received):
        fills = received.path == "/infill" and "input_prefix" in received.body
        return "llama.infill" if fills else super().dialect_of(received)

    def route(self, path, body):
        match path:
            case "/infill":
                return 500, {"error": {"message": "key 'input_suffix' not found"}}
            case "/detokenize":
                return {"content": bytes(body["tokens"]).decode()}
            case "/tokenize" if body.get("with_pieces"):
                return {"tokens": [{"id": id, "piece": [id]} for id in body["content"].encode()]}
        return super().route(path, body)


class Vllm(vllm.Vllm):
    """With a model such as DeepSeek-V4, whose renderer takes a suffix."""

    def route(self, path, body):
        match path:
            case "/openapi.json":
                return {"paths": {"/v1/completions": {}, "/v1/rerank": {}}}
            case "/detokenize":
                return {"prompt": bytes(body["tokens"]).decode()}
        return super().route(path, body)


class VllmWithoutSuffix(Vllm):
    def refusal(self, received):
        if "suffix" in received.body:
            said = "suffix is only supported for models with FIM completion rendering"
            return Refuse(400, {"error": {"message": said, "param": "suffix", "code": 400}})
        return super().refusal(received)


_PERSONAS = {
    "llama.cpp": LlamaCpp,
    "ollama": ollama.Ollama,
    "sglang": partial(sglang.Sglang, completion_template="qwen_coder"),
    "vllm": Vllm,
    "vllm-without-suffix": VllmWithoutSuffix,
}


async def join(stack, relay, kind, script=None, *, models=("m",), **traits):
    """An engine of that kind with a worker on `relay`. Returns both."""
    engine = ScriptedEngine(models=models, script=script)
    engine.persona = _PERSONAS[kind](engine, **traits)
    await stack.nursery.start(engine.serve)
    worker = await stack.worker(relay, engine)
    engine.calls.clear()  # of the worker's probes
    return engine, worker
