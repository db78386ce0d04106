import os

# Test files run side by side. torch's threads spin while they wait, so with more threads than cores all would crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Some machines set this to decades, which overflows in the hub client's `select`.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
