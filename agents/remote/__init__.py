"""Agents whose model runs elsewhere: on vLLM servers, or behind an OpenAI-compatible API."""
