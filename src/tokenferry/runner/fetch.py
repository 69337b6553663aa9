"""From a model's name to a folder that holds it."""

from pathlib import Path
from typing import Final

from huggingface_hub import errors, snapshot_download

from tokenferry.runner import DEFAULT_MODEL, DEFAULT_REVISION

# No code and no pickles: nothing that is downloaded can run.
_WANTED: Final = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors"]


class Unusable(Exception):
    """Says, in one line, why a model cannot be served."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def fetch(model: str) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            raise Unusable("it is a file; give the folder that holds config.json and the weights")
        folder = _download(model)
    if not ((folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))):
        raise Unusable("it needs config.json and model*.safetensors; GGUF files need llama.cpp")
    return folder


def _download(model: str) -> Path:
    revision = DEFAULT_REVISION if model == DEFAULT_MODEL else None
    try:
        # Subfolders hold other formats of the same weights.
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=_WANTED, ignore_patterns="*/*"
            )
        )
    except errors.HFValidationError:
        raise Unusable("it is neither a folder nor a Hugging Face id like owner/name") from None
    except errors.GatedRepoError:
        raise Unusable("it is gated; accept its terms on Hugging Face and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder or Hugging Face model (a private one needs HF_TOKEN)"
        raise Unusable(problem) from None
    except Exception as error:  # the hub lets its HTTP client's and the disk's errors through
        raise Unusable(f"it is no folder, and the download failed: {first_line(error)}") from None
