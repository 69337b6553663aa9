"""The relay's settings."""

from typing import Annotated

import platformdirs
from msgspec import Struct

from tokenferry.runtime.settings import about

MIB = 2**20


class StoreSettings(Struct, kw_only=True):
    data: Annotated[str, about("The folder for keys and usage.", min_length=1)] = (
        platformdirs.user_data_dir("tokenferry")
    )


class RelaySettings(StoreSettings, kw_only=True):
    bind: Annotated[str, about("Where to listen: HOST:PORT or unix:PATH.")] = "127.0.0.1:1984"
    open: Annotated[bool, about("Admit clients and workers that have no key.")] = False
    hosts: Annotated[
        list[str], about("The only Host names that keyless callers may use. Empty means any.")
    ] = []
    trusted_proxies: Annotated[
        list[str], about("Addresses, networks or `unix`, whose X-Forwarded-For is believed.")
    ] = []
    public_url: Annotated[
        str | None, about("The relay's URL as others see it, for the lines that its pages print.")
    ] = None
    cors_origins: Annotated[
        list[str], about("Globs for the web origins whose pages may call the relay.")
    ] = []

    aliases: Annotated[
        dict[str, Annotated[list[str], about("", min_length=1)]],
        about("Names or globs, each with the models to try for it, in order."),
    ] = {}
    default_model: Annotated[str | None, about("The model for requests that name none.")] = None

    max_body_mb: Annotated[float, about("The largest request body, in MiB.", gt=0, le=1024)] = 64
    body_budget_mb: Annotated[
        float, about("All request bodies and replies held at once, in MiB.", gt=0, le=2**30)
    ] = 512
    max_queue: Annotated[int, about("Waiting requests per model.", ge=0)] = 4096
    max_queue_per_caller: Annotated[int, about("Of those, from one key or address.", ge=0)] = 1024
    attempts: Annotated[int, about("Workers to try without any progress.", ge=1, le=16)] = 3

    queue_timeout: Annotated[float, about("Seconds to wait for a free slot.", gt=0)] = 300
    first_token_timeout: Annotated[
        float, about("Seconds for an engine to load the model and read the prompt.", gt=0)
    ] = 900
    stall_timeout: Annotated[float, about("Seconds of silence allowed mid-answer.", gt=0)] = 600
    client_timeout: Annotated[
        float, about("Seconds for which a client may stop reading or sending.", gt=0)
    ] = 60
    model_grace: Annotated[
        float, about("Seconds to wait for a model whose last worker has left.", ge=0)
    ] = 10
    drain_timeout: Annotated[
        float, about("Seconds for running answers to finish after SIGTERM.", ge=0)
    ] = 60

    @property
    def max_body(self) -> int:
        return int(self.max_body_mb * MIB)
