"""The `eagle` command: parsing and printing only."""
