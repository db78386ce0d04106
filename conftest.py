import os

# Test files run side by side. torch's threads spin while they wait, so with more threads than cores all would crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")
