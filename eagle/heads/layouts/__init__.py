"""Adapters between other projects' files and our heads. docs/how-to/interchange.md lists them.

To add a layout, write a file with a `read` or a `write`, and add a line to a table in `table.py`.
"""
