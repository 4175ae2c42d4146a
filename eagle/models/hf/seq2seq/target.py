"""TEMPORARY: keeps an exception of the import contracts in use."""

from eagle.models.stored import StoredTarget as StoredTarget
