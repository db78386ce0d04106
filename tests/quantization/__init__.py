"""Quantized checkpoints, and int8 on loading."""
