"""The OpenAI-compatible server. `service` and all that it imports know nothing of the web framework."""
