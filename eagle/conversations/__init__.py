"""The one reader of prompts and conversations, which every command uses."""
