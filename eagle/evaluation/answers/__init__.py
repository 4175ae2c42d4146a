"""Read and validate answer files.

An answer file is a JSON Lines file with one line for each question. A line holds one or more
choices, which are separate answers to the question, and each choice has a text for every turn of
the conversation. This project's files also hold the raw counts and times of every round.

`schema.py` defines a line, and `reader.py` reads a file of them. Files from upstream EAGLE and from
Spec-Bench are read too. docs/reference/formats.md describes the format for users.
"""
