"""A package, so that pytest does not import these as `kernels.tests` and hide the `kernels` that transformers uses."""
