"""Settings from a TOML file, `TOKENFERRY_*` variables and flags, the later overriding the earlier.

A command's settings are one struct, from which its flags, their help and their checks all come.
"""

import difflib
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from tokenferry.runtime.logs import Level, Style, log

PREFIX: Final = "TOKENFERRY_"
S = TypeVar("S", bound=Struct)


class UsageError(Exception):
    """Something that whoever runs the command must fix. The message says what."""


def about(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


class LogSettings(Struct, kw_only=True):
    log_level: Annotated[Level, about("The least severe messages to log.")] = "info"
    log_format: Annotated[Style, about("Log lines as text or as JSON.")] = "text"


def load(
    shape: type[S],
    config: str | Path | None = None,
    flags: Mapping[str, object] | None = None,
    *,
    others: Collection[str] = (),
    saved: Callable[[Mapping[str, object]], Mapping[str, object]] = lambda given: {},
) -> S:
    """`others` are the settings of other commands, which may share the environment.

    `saved` is shown what was given, and returns values for what was not.
    """
    kinds = _fields(inspect.type_info(shape))
    values: dict[str, object] = {}
    sources: dict[str, str] = {}
    if config := config or os.environ.get(f"{PREFIX}CONFIG"):
        values = _tidy_table(_read_toml(Path(config).expanduser()), kinds, f" in {config}")
        sources = {name: f"`{name}` in {config}" for name in values}
    for variable, text in os.environ.items():
        name = variable.upper().removeprefix(PREFIX).lower()
        if not variable.upper().startswith(PREFIX) or name == "config" or not text.strip():
            continue
        if name in kinds:
            values[name], sources[name] = _tidy(text, kinds[name], ""), variable
        elif name not in others:
            if nearest := difflib.get_close_matches(name, [*kinds, *others, "config"], 1, 0.7):
                hint = PREFIX + nearest[0].upper()
                raise UsageError(f"{variable} is not a setting. Did you mean {hint}?")
            log.warning("ignoring a variable that is not a setting", variable=variable)
    for name, value in (flags or {}).items():
        values[name], sources[name] = _tidy(value, kinds[name], ""), f"--{name.replace('_', '-')}"
    try:
        return msgspec.convert({**values, **saved(values)}, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        path = path.rstrip("`")
        name = path.partition("[")[0].partition(".")[0]
        if choices := getattr(bare(kinds[name]), "values", None) if name else None:
            problem = f"choose one of {', '.join(map(str, choices))}"
        where = sources.get(name, "the settings") + (f" (at {path})" if path != name else "")
        raise UsageError(f"{where}: {problem}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def bare(kind: inspect.Type) -> inspect.Type:
    """A setting's type without its description or its `| None`."""
    if isinstance(kind, inspect.Metadata):
        return bare(kind.type)
    return bare(kind.types[0]) if isinstance(kind, inspect.UnionType) else kind


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    assert isinstance(kind, inspect.StructType)
    return {field.encode_name: field.type for field in kind.fields}


def _tidy_table(
    table: dict[str, Any], kinds: dict[str, inspect.Type], where: str
) -> dict[str, object]:
    tidy: dict[str, object] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name not in kinds:
            nearest = difflib.get_close_matches(name, kinds, 1, 0)[0]
            flat = isinstance(value, dict) and value.keys() & kinds.keys()
            hint = "Put its keys at the top of the file." if flat else f"Did you mean `{nearest}`?"
            raise UsageError(f"`{key}`{where} is not a setting. {hint}")
        if name in tidy:
            raise UsageError(f"`{name}`{where} is set twice, in two spellings")
        tidy[name] = _tidy(value, kinds[name], where)
    return tidy


def _tidy(value: object, kind: inspect.Type, where: str) -> object:
    """Accept what people type: any letter case, and one item or commas in place of a list."""
    match bare(kind), value:
        case inspect.StructType() as table, dict():
            return _tidy_table(value, _fields(table), where)
        case inspect.DictType(value_type=item), dict():
            return {key: _tidy(each, item, where) for key, each in value.items()}
        case inspect.ListType(item_type=item), list():
            return [_tidy(each, item, where) for each in value]
        case inspect.ListType(item_type=item), str():
            return [_tidy(each, item, where) for each in value.split(",") if each.strip()]
        case inspect.BoolType(), str():
            word = value.strip().lower()
            return {"yes": True, "on": True, "no": False, "off": False}.get(word, word)
        case inspect.LiteralType(values=words), bool() if "yes" in words:
            return "yes" if value else "no"
        case inspect.LiteralType(), str():
            return value.strip().lower()
        case inspect.StrType(), int() if not isinstance(value, bool):
            return str(value)
        case _, str():
            return value.strip()
    return value
