"""A real cluster of two nodes, on loopback."""

import asyncio
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tilewise import EngineDeadError
from tilewise.batch import ray_pool
from tilewise.batch.results import Results
from tilewise.batch.stage import Stage
from tilewise.cli import main
from tilewise.runner import ray_ranks
from tiny import assert_same, mixed, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


@pytest.fixture(scope="module")
def ray():
    assert "ray" not in sys.modules, "Ray reads some of these settings when it is imported"
    home = Path(tempfile.mkdtemp())  # short, as the path of a socket must be
    # Without this file the head asks cloud metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_TMPDIR", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: loopback, and no probe for an address
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "num_gpus": 2, "node_ip_address": "127.0.0.1"}  # Ray takes GPUs on trust
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield ray_ranks.join()
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(home, ignore_errors=True)


def actors():
    """The processes of this cluster's workers and ranks."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if "".join(child.cmdline()).startswith("ray::_Actor") else []
    return found


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def _no_actor_is_left(ray):
    yield
    until(lambda: not actors() and ray.available_resources().get("CPU") == 2)


def test_a_worker_killed_in_mid_job_costs_no_row(tiny_folder, photos, expected, read, tmp_path, monkeypatch, caplog):
    table, output, append, killed = tmp_path / "rows.csv", tmp_path / "results.jsonl", Results.append, []
    table.write_text("id,image\nbad,none.png\n" + "".join(f"{n},{photos}/{n % 6}.png\n" for n in range(120)))

    def append_and_kill(results, row, *rest):
        append(results, row, *rest)
        if row.id == "20":
            workers = actors()
            assert len({worker.ppid() for worker in workers}) == 2  # one on each node
            killed.append(max(workers, key=lambda worker: sum(worker.cpu_times()[:2])))
            killed[0].kill()

    monkeypatch.setattr(Results, "append", append_and_kill)
    flags = f"--model {tiny_folder} --dtype float32 --device cpu --max-tokens 8 --max-num-seqs 2".split()
    assert main(["batch", str(table), "-o", str(output), "--ray", *flags]) == 3
    results, answers = read(output), [expected(number).strip() for number in range(6)]
    assert results.pop("bad")["error"]["code"] == "invalid_request"
    assert {id_: line["text"] for id_, line in results.items()} == {str(n): answers[n % 6] for n in range(120)}
    assert killed
    assert "a Ray worker is lost" in caplog.text


def test_a_row_that_kills_workers_fails_alone_and_a_worker_that_cannot_start_stops_the_job(job, read, monkeypatch):
    class Fragile:
        async def placed(self):
            pass

        async def start(self, folder, engine, args, base):
            if args.prompt == "unloadable":
                raise ValueError("no such weights")

        async def answer(self, row):
            await asyncio.sleep(0.05)
            return os._exit(1) if row.id == "0" else row.head()

    monkeypatch.setattr(ray_pool, "_Actor", Fragile)
    job.start, engine = ray_pool.RayPool, {"data_parallel_size": 1}
    with pytest.raises(EngineDeadError, match="failed to start: no such weights"):
        job.run(engine=engine, prompt="unloadable")
    assert job.run(engine=engine).total == 10
    errors = {id_: line["error"] and line["error"]["code"] for id_, line in read(job.output).items()}
    assert errors == dict.fromkeys("123456789") | {"0": "worker_lost"}


def test_two_ranks_on_two_nodes_give_one_processs_tokens_and_a_killed_one_is_named(ray, start, plain):
    llm = start(tensor_parallel_size=2, distributed_executor_backend="ray")
    assert_same(run(llm, mixed()), run(plain, mixed()))
    (rank,) = actors()
    assert f"--node_id={ray.get_runtime_context().get_node_id()}" not in rank.parent().cmdline()
    assert any(word.startswith("--node_id=") for word in rank.parent().cmdline())
    rank.kill()
    with pytest.raises(EngineDeadError, match="rank 1 was killed"):
        run(llm, mixed())


def test_no_rank_gets_the_callers_gpu(ray, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    places = []
    monkeypatch.setattr(ray_ranks._Rank, "__init__", lambda self, ray, actor, idle, *_: places.append((actor, idle)))
    ray_ranks.launch(torch.device("cuda", 1), [print] * 3)
    found = [ray.get(actor.place.remote()) for actor, _ in places]
    places.clear()
    assert len({(node, *gpus) for node, gpus in found}) == 3
    assert (ray.get_runtime_context().get_node_id(), ["1"]) not in found


def test_too_few_resources_are_an_error_and_not_a_wait(ray, tiny_folder, photos, tmp_path, monkeypatch, capsys):
    with pytest.raises(ValueError, match="tensor_parallel_size=5, but the Ray cluster has 4 GPUs"):
        ray_ranks.launch(torch.device("cuda", 0), [print] * 4)

    flags = f"--model {tiny_folder} --ray --tensor-parallel-size 3".split()
    assert main(["batch", str(photos), "-o", str(tmp_path / "results.jsonl"), *flags]) == 1
    assert "a worker needs 3 GPUs, but the Ray nodes have [2, 2]" in capsys.readouterr().err

    others = ray.util.placement_group([{"CPU": 1}] * 2)
    assert others.wait(60)
    monkeypatch.setattr(ray_ranks, "_PLACING_SECONDS", 0.5)
    with pytest.raises(ValueError, match="no free CPU for rank 1"):
        ray_ranks.launch(torch.device("cpu"), [print])
    ray.util.remove_placement_group(others)


def test_the_stage_answers_a_dataset(ray, tiny_folder, photos, expected):
    import ray.data

    items = [{"n": n, "image": f"{photos}/{n}.png", "prompt": "Why?" if n % 2 else ""} for n in range(7)]
    dataset = ray.data.from_items(items).map_batches(
        Stage,
        fn_constructor_kwargs={"model": str(tiny_folder), "dtype": "float32", "max_tokens": 8},
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    *good, bad = sorted(dataset.take_all(), key=lambda row: row["n"])
    answers = [expected(n, prompt="Why?" if n % 2 else "Describe this image.").strip() for n in range(6)]
    assert [(row["text"], row["error"]) for row in good] == [(answer, "") for answer in answers]
    assert "6.png" in bad["error"]


def test_the_cluster_listens_and_connects_on_loopback_only():
    ends = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            ends += [(process.name(), end.ip) for c in process.net_connections() for end in (c.laddr, c.raddr) if end]
    assert ends
    assert [end for end in ends if end[1].removeprefix("::ffff:") not in ("127.0.0.1", "::1")] == []
