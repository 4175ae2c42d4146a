"""Adapters between other projects' files and our heads. docs/how-to/interchange.md lists them.

A *layout* is one project's way of naming a head's tensors and the keys of its config.json. An
adapter's `read` translates a folder into our names, and its `write` converts a head for another
engine. A head that is read wrongly shows only as low acceptance, so adapters refuse whatever they
cannot translate.

To add a layout, write a file with a `read` or a `write`, and add a line to a table in `table.py`.
"""
