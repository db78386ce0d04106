"""Where the engines behind an `AsyncLLM` run: on a thread, or in a process each."""
