"""Real engines for speech: whisper.cpp with Whisper tiny, and Piper with one voice."""

import json
import struct
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import free_port
from tests.support.programs import cached, persistently, piper_python, program
from tests.support.real import serving

VOICE = "en_US-ljspeech-medium"
SENTENCE = "The quick brown fox jumps over the lazy dog."
#: With these, Piper gives the same bytes each time.
NO_NOISE = {"noise_scale": 0, "noise_w_scale": 0}
_WHISPER = "openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
_VOICES = "rhasspy/piper-voices", "787e2bde51f316fdd6727dbe37b765f37c766413"
#: The parts of a tensor's name in transformers, and what whisper.cpp calls them.
_PARTS = {
    "layers": "blocks",
    "self_attn": "attn",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn": "cross_attn",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
}


def _download(source, *patterns):
    from huggingface_hub import snapshot_download

    named = {"revision": source[1], "allow_patterns": list(patterns)}
    return Path(persistently(lambda: snapshot_download(source[0], **named)))


def whisper_weights():
    return _download(_WHISPER, "*.json", "model.safetensors")


def _ggml_name(name):
    side, *parts = name.split(".")[1:]
    if parts[0] == "embed_positions":
        return f"{side}.positional_embedding"
    names = _PARTS | {"layer_norm": "ln_post" if side == "encoder" else "ln"}
    return ".".join([side, *(names.get(part, part) for part in parts)])


def _convert(folder):
    """whisper.cpp's file is sizes, mel filters, the vocabulary and then the tensors."""
    import numpy
    from safetensors.numpy import load_file

    def numbers(*values):
        return struct.pack(f"<{len(values)}i", *values)

    source = whisper_weights()
    config, features, vocabulary = (
        json.loads((source / f"{name}.json").read_bytes())
        for name in ("config", "preprocessor_config", "vocab")
    )
    sizes = [config["vocab_size"]]
    for side, length in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        keys = length, "d_model", f"{side}_attention_heads", f"{side}_layers"
        sizes += (config[key] for key in keys)
    filters = numpy.array(features["mel_filters"], "<f4")
    # In the vocabulary, a byte that is not printable is written as a character from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    unhide = dict(enumerate(hidden, 256))
    with open(folder / "tiny.bin", "wb") as out:
        out.write(b"lmgg" + numbers(*sizes, config["num_mel_bins"], 1, *filters.shape))
        out.write(filters.tobytes() + numbers(len(vocabulary)))
        for token in sorted(vocabulary, key=vocabulary.get):
            out.write(numbers(len(token)) + token.translate(unhide).encode("latin-1"))
        for name, tensor in load_file(source / "model.safetensors").items():
            name = _ggml_name(name)
            is_half = tensor.ndim > 1 and "positional" not in name
            shape = (1, *tensor.shape) if "conv" in name and not is_half else tensor.shape[::-1]
            out.write(numbers(len(shape), len(name), is_half, *shape) + name.encode())
            out.write(tensor.astype("<f2" if is_half else "<f4").tobytes())


def whisper_command(port):
    """It attends to 5 s of a recording and not 30, which is several times quicker."""
    model = cached(f"whisper-tiny-{_WHISPER[1][:12]}", _convert) / "tiny.bin"
    options = f"-t 1 -ac 256 --host 127.0.0.1 --port {port}".split()
    return [str(program("whisper-server")), "-m", str(model), *options]


def piper_command(port):
    path = f"en/en_US/ljspeech/medium/{VOICE}.onnx"
    voice = _download(_VOICES, path, f"{path}.json") / path
    options = f"--host 127.0.0.1 --port {port}".split()
    return [str(piper_python()), "-m", "piper.http_server", "-m", str(voice), *options]


@contextmanager
def whisper_server():
    """A worker shares it as "whisper"."""
    with serving(whisper_command(port := free_port()), port, "/health") as server:
        yield server


@contextmanager
def piper_server():
    """A worker shares it as "piper"."""
    with serving(piper_command(port := free_port()), port, "/voices") as server:
        yield server
