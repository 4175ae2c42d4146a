"""The options of a server that runs the target."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from eagle.errors import require, some_of
from eagle.options.checks import check_range, flag


@dataclass(frozen=True)
class ServerOptions:
    """A server that runs the target."""

    server: Annotated[str | None, arg(metavar="URL")] = None
    """The address of the server. `eagle distill` works with any OpenAI-compatible server, and
    --features server needs vLLM."""
    server_model: str | None = None
    """The model to ask for, if the server has several."""
    api_key: str | None = field(default=None, repr=False)
    """The server's API key. Without this option, the key is read from the environment, where each
    key is meant for one server only. EAGLE_API_KEY is sent to EAGLE_BASE_URL, or by default to a
    server on this machine. OPENAI_API_KEY is sent to OPENAI_BASE_URL, or by default to OpenAI."""
    server_timeout: float | None = None
    """The number of seconds to wait for one reply. The default is 120 for features, and 3600 for
    answers."""
    server_retries: int = 6
    """How many times a failed request is tried again. The pause between tries doubles from half a
    second up to a minute, and is longer if the server asks for that."""

    def __post_init__(self) -> None:
        check_range(self, "server_retries", low=0)
        check_range(self, "server_timeout", low=0.001, high=10**6)


@dataclass(frozen=True)
class HostOptions(ServerOptions):
    """A vLLM server that runs the target, so that its layers need not be loaded here."""

    server: Annotated[str | None, arg(metavar="URL")] = None
    """Get the target's answers and hidden states from the vLLM server at this address. The rounds
    are then replayed, so no speed is measured."""
    server_model: str | None = None
    """The model to ask for, if the server has several. Giving it also confirms that this model is
    the target, when the server has loaded it under another name than --base-model-path."""
    feature_dir: Path | None = None
    """The folder in which the server writes its hidden states, which is its shared_storage_path.
    The default is the system's temporary folder."""
    server_taps: tuple[int, ...] = ()
    """The layers whose hidden states the server returns, as in its config. Give them if it returns
    more than one head reads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [
            flag(option.name)
            for option in fields(self)
            if getattr(self, option.name) != option.default
        ]
        require(self.server or not given, f"{some_of(given)} can be used only with --server")
