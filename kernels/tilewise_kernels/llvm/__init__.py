"""CPU kernels, written in Python and compiled by LLVM for this processor and each model's sizes at first use."""
