"""OpenAI's HTTP API over the engine. `docs/serving.md` is its manual."""
