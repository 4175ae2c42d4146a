"""The `eagle test-plugin` command."""

from collections.abc import Sequence
from dataclasses import dataclass

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph
from eagle.cli.running import announce
from eagle.errors import require


@dataclass(frozen=True)
class PluginOptions:
    """Run the contract tests on your own plug-ins, with a tiny random target on the CPU.

    A contract is what the engine or the trainer relies on a plug-in to do. The exit status is 0 if
    the tests pass, and 1 if a contract is broken.

    Example:
      eagle test-plugin --tree entropy_tree:EntropyTree
    """

    drafter: str | None = None
    """The drafter to test, as `my_module:MyDrafter`."""
    tree: str | None = None
    """The tree policy to test, as `my_module:MyTree`."""
    accept: str | None = None
    """The acceptance rule to test, as `my_module:MyRule`."""
    schedule: str | None = None
    """The schedule to test, as `my_module:MySchedule`."""
    head: str | None = None
    """The kind of head to test, as `my_module:MyHead`. Such a head is trained for a few steps,
    saved and loaded."""
    loss: str | None = None
    """The token loss to test, as `my_module:my_loss`. A head is trained with it for a few steps."""


PARSER = Parser(PluginOptions)


def command(arguments: Sequence[str], program: str) -> int:
    options = PARSER.parse(arguments, program)
    parts = {kind: name for kind, name in vars(options).items() if name}
    require(parts, "name a part to test, as in --tree my_module:MyTree")
    announce(program, f"testing {', '.join(parts.values())}")
    from eagle.testing import ContractError, check_plugin

    try:
        passed_contracts = check_plugin(**parts)
    except ContractError as error:
        print_paragraph(f"FAILED {error}")
        return 1
    for contract in passed_contracts:
        print_paragraph(f"ok {contract}")
    return 0
