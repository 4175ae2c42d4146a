"""The `eagle serve` command."""

from collections.abc import Sequence

from eagle.cli.running import parse
from eagle.errors import import_extra
from eagle.serve.options import ServeOptions


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ServeOptions, arguments, program)
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from eagle.serve.server import serve

    serve(options)
