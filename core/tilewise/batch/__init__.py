"""Batch jobs: rows from a file or a folder, through `AsyncLLM`, into a file of results that can be resumed."""
