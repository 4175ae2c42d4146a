"""`eagle serve`: OpenAI's API, metrics and a live page, over the step-based engine."""
