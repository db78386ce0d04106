"""One module per command. Its docstring is the help, `configure` adds its flags, and `run` returns its exit status.

All of them are imported at every launch, so each imports torch and other heavy packages only inside `run`.
"""
