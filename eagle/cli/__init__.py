"""The `eagle` command, with one module for each of its subcommands.

A command's module has a `PARSER`, which turns flags into a dataclass of options, and a function
`command(arguments, program)`. That function parses the flags, announces what it is about to do, and
only then imports torch. So the help, an error about a flag and the first line of output all appear
without delay.

To add a command, write its module and give it a line in `catalog.py`.
"""
