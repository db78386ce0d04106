"""Quantized checkpoints, and int8 on loading. An unquantized model imports only `settings`."""
