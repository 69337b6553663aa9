"""A real cross-encoder as a GGUF file, which nobody publishes and Ollama cannot convert."""

import json
import struct
from pathlib import Path

from tests.support.programs import cached
from tests.support.real import SOURCES, llama_server, weights

#: llama.cpp's name for each of BERT's tensors, outside a layer and inside one.
_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_ALIGNMENT = 32


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: object) -> bytes:
    """GGUF's number for its type, and then the value."""
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    code, number = {int: ("I", 4), float: ("f", 6), bool: ("?", 7)}[type(value)]
    return struct.pack(f"<I{code}", number, value)


def _settings(source: Path) -> dict[str, object]:
    config = json.loads((source / "config.json").read_bytes())
    ids = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    # BERT marks the pieces that continue a word, and llama.cpp those that begin one.
    words = [
        word if word.startswith("[") and word.endswith("]") else f"▁{word}".removeprefix("▁##")
        for word in sorted(ids, key=ids.get)
    ]
    return {
        "general.architecture": "bert",
        "bert.block_count": config["num_hidden_layers"],
        "bert.context_length": config["max_position_embeddings"],
        "bert.embedding_length": config["hidden_size"],
        "bert.feed_forward_length": config["intermediate_size"],
        "bert.attention.head_count": config["num_attention_heads"],
        "bert.attention.layer_norm_epsilon": config["layer_norm_eps"],
        "bert.attention.causal": False,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type_count": config["type_vocab_size"],
        "tokenizer.ggml.bos_token_id": ids["[CLS]"],
        "tokenizer.ggml.eos_token_id": ids["[SEP]"],
        "tokenizer.ggml.add_eos_token": True,
        "tokenizer.ggml.add_sep_token": False,
    }


def _write(folder: Path) -> None:
    source = weights("reranker")
    stored = (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    index, data = [], bytearray()
    for key, entry in json.loads(stored[8:start]).items():
        if entry.get("dtype") != "F32":
            continue
        name, _, kind = key.removeprefix("bert.").rpartition(".")
        block = ""
        if name.startswith("encoder.layer."):
            _, _, layer, name = name.split(".", 3)
            block = f"blk.{layer}."
        shape, (begin, end) = entry["shape"][::-1], entry["data_offsets"]
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        index.append(_text(f"{block}{_NAMES[name]}.{kind}") + place)
        data += stored[start + begin : start + end] + bytes((begin - end) % _ALIGNMENT)
    settings = [_text(name) + _value(value) for name, value in _settings(source).items()]
    head = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(index), len(settings)), *settings, *index])
    (folder / "model.gguf").write_bytes(head + bytes(-len(head) % _ALIGNMENT) + data)


def reranking_server(*extra_args: str):
    """llama-server with the model "ranker"."""
    file = cached(f"reranker-{SOURCES['reranker'][1][:12]}", _write) / "model.gguf"
    flags = ["-m", str(file), "--reranking", "-np", "1", *extra_args]
    return llama_server("minilm", *flags, alias="ranker")
