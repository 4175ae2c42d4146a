"""Helpers that know nothing about models: files, JSON records, option files and terminal output.

Commands such as `eagle stats` and `eagle --help` must start quickly, so no file in this package
imports torch or transformers.
"""
