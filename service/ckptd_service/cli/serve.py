"""`ckptd serve` and `ckptd dashboard`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from .. import config, flags
from . import options

Command = Callable[..., None]


def _taking(names: Iterable[str]) -> Callable[[Command], Command]:
    """Give a command these flags of the table. typer takes a command's options from its signature."""

    def parameter(name: str) -> inspect.Parameter:
        kind: Any = list[str] | None if flags.FLAGS[name].repeats else str | None
        keyword = name.removeprefix("--").replace("-", "_")
        annotation = Annotated[kind, options.of_sidecar(name)]
        return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        parameters = list(map(parameter, names))
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _settings(given: dict[str, Any], role: config.Role) -> config.Settings:
    typed = {"--" + keyword.replace("_", "-"): value for keyword, value in given.items() if value is not None}
    texts = {name: value if isinstance(value, str) else ",".join(value) for name, value in typed.items()}
    return config.settings({"--http": flags.DEFAULT_HTTP} | texts, role)


def _run(settings: config.Settings) -> None:
    # The other commands start faster without it.
    from .. import server

    server.serve(settings)


@_taking(flags.FLAGS)
def serve(**given: Any) -> None:
    """Run a sidecar. A listener beyond loopback needs CKPTD_TOKEN."""
    _run(_settings(given, "sidecar"))


@_taking(name for name, flag in flags.FLAGS.items() if flag.for_dashboard)
def dashboard(**given: Any) -> None:
    """Serve the dashboard and REST for all runs of a store, with no buffer and no trainers."""
    settings = _settings(given, "dashboard")
    if settings.http is None:
        raise ValueError(f"--http: the dashboard needs an address, such as {flags.DEFAULT_HTTP}.")
    _run(settings)
