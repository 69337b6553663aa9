"""A chat template read from the files that come with a model."""

from pathlib import Path

import msgspec
from msgspec import Struct

from tokenferry.dialects.mlx.template import Template


class _Token(Struct):
    content: str


class _Named(Struct):
    name: str
    template: str


class _Config(Struct):
    chat_template: str | list[_Named] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None


def load_template(path: Path) -> Template:
    """From a Jinja file, a tokenizer_config.json or a model's folder.

    A Jinja file takes its special tokens from a tokenizer_config.json beside it. Raises `OSError`
    if a file cannot be read, and `ValueError` if there is no usable template.
    """
    source: str | list[_Named] | None
    if path.is_dir():
        config = _config_in(path)
        source = _jinja_in(path) or config.chat_template
    elif path.suffix == ".json":
        config = _read_config(path)
        source = config.chat_template or _jinja_in(path.parent)
    else:
        source, config = path.read_text("utf-8"), _config_in(path.parent)
    if isinstance(source, list):
        source = next((each.template for each in source if each.name == "default"), None)
    if not source:
        raise ValueError(f"{path} holds no chat template")
    return Template(source, _spelling(config.bos_token), _spelling(config.eos_token))


def _jinja_in(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    return path.read_text("utf-8") if path.is_file() else ""


def _config_in(folder: Path) -> _Config:
    path = folder / "tokenizer_config.json"
    return _read_config(path) if path.is_file() else _Config()


def _read_config(path: Path) -> _Config:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Config)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is not a tokenizer's configuration: {error}") from None


def _spelling(token: str | _Token | None) -> str:
    return token.content if isinstance(token, _Token) else token or ""
