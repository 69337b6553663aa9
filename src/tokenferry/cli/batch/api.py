"""OpenAI's routes for files and batches, as far as the command needs them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Final, TypeVar

import httpx2
import msgspec
from msgspec import Struct, field

from tokenferry.cli.batch.files import Requests
from tokenferry.runtime.addresses import Address, is_loopback
from tokenferry.runtime.settings import UsageError

T = TypeVar("T")
#: In a batch's metadata: which file it was made from.
_DIGEST: Final = "input_sha256"
#: A relay may check the whole of a 200 MB file before it answers.
_TIMEOUT: Final = httpx2.Timeout(300, connect=10)


class Away(UsageError):
    """The relay cannot answer now, and may later."""


class Counts(Struct):
    completed: int = 0
    failed: int = 0


class Problem(Struct):
    message: str = ""
    line: int | None = None


class _Problems(Struct):
    data: list[Problem] = []


class Batch(Struct):
    id: str
    status: str
    input_file_id: str
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: Counts = field(default_factory=Counts)
    errors: _Problems | None = None
    metadata: dict[str, str] | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")


class _Page(Struct):
    data: list[Batch]
    has_more: bool = False


class _File(Struct):
    id: str


class _Refusal(Struct):
    error: Problem


class BatchApi:
    def __init__(self, relay: Address, key: str) -> None:
        self._origin = relay.origin
        self._http = httpx2.Client(
            base_url=f"{relay.url}/v1",
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            trust_env=not is_loopback(relay.host),
        )

    def close(self) -> None:
        self._http.close()

    def find(self, requests: Requests) -> Batch | None:
        """The newest batch of this file, passing over those that failed before doing any work."""
        query = {"limit": "100"}
        while True:
            page = self._call(_Page, "GET", "batches", params=query)
            for batch in page.data:
                same = (batch.metadata or {}).get(_DIGEST) == requests.digest
                if same and (batch.status != "failed" or batch.output_file_id):
                    return batch
            if not (page.has_more and page.data):
                return None
            query["after"] = page.data[-1].id

    def upload(self, name: str, content: IO[bytes]) -> str:
        form = {"data": {"purpose": "batch"}, "files": {"file": (name, content)}}
        return self._call(_File, "POST", "files", **form).id

    def create(self, file_id: str, requests: Requests) -> Batch:
        wanted = {
            "input_file_id": file_id,
            "endpoint": requests.endpoint,
            "completion_window": "24h",
            "metadata": {_DIGEST: requests.digest},
        }
        return self._call(Batch, "POST", "batches", json=wanted)

    def retrieve(self, id: str) -> Batch:
        return self._call(Batch, "GET", f"batches/{id}")

    def delete(self, file_id: str) -> None:
        self._call(_File, "DELETE", f"files/{file_id}")

    def download(self, file_id: str) -> IO[bytes]:
        """Into a temporary file, which the caller closes."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with self._asking("GET", f"files/{file_id}/content") as reply:
                copy.writelines(reply.iter_bytes())
        except BaseException:
            copy.close()
            raise
        copy.seek(0)
        return copy

    def _call(self, shape: type[T], method: str, path: str, **more: Any) -> T:
        with self._asking(method, path, **more) as reply:
            try:
                return msgspec.json.decode(reply.read(), type=shape)
            except msgspec.DecodeError:
                raise UsageError(f"{self._origin} did not answer as a relay does") from None

    @contextmanager
    def _asking(self, method: str, path: str, **more: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **more) as reply:
                if not reply.is_success:
                    raise self._refusal(reply)
                yield reply
        except httpx2.HTTPError as error:
            raise Away(f"cannot reach {self._origin}: {error}") from None

    def _refusal(self, reply: httpx2.Response) -> UsageError:
        said = f"{self._origin} answered {reply.status_code}"
        try:
            said += f": {msgspec.json.decode(reply.read(), type=_Refusal).error.message}"
        except msgspec.DecodeError:
            said += f" {reply.reason_phrase}"
        if reply.status_code == 401:
            said += "\nPass a client key with --key, or save one with `tokenferry login URL`."
        return Away(said) if reply.status_code in (429, 502, 503, 504) else UsageError(said)
