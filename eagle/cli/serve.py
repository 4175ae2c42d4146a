"""The `eagle serve` command."""

from collections.abc import Sequence

from eagle.cli.parser import Parser
from eagle.cli.running import announce
from eagle.errors import import_extra
from eagle.serve.options import ServeOptions

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    ServeOptions,
    common="base_model_path ea_model_path drafter host port api_key batch_size answer_file device",
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"starting a server for {options.target.base_model_path}")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from eagle.serve.server import serve

    serve(options)
