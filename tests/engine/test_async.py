import asyncio

import pytest

from tilewise import AsyncEngineArgs, AsyncLLM, EngineDeadError, InputError, RequestOutputKind
from tilewise.runner.runner import Runner
from tiny import assert_same, greedy, mixed, prompt, run


@pytest.fixture
def engine(tiny_folder):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_folder, dtype="float32"))
    yield llm
    llm.shutdown()


async def collect(stream):
    return [output async for output in stream]


def together(*streams):
    async def gather():
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    return asyncio.run(gather())


def test_concurrent_streams_end_with_their_answers_alone_and_a_bad_one_fails_alone(engine, plain):
    bad, *streams = together(*(engine.generate(one, greedy()) for one in ["<image>", *mixed()]))
    assert isinstance(bad, InputError)
    assert_same([outputs[-1] for outputs in streams], run(plain, mixed()))


def test_the_three_kinds_of_output_tell_the_same_story(engine):
    cumulative, delta, [final] = together(
        *(engine.generate(prompt((9, 9)), greedy(200, output_kind=kind)) for kind in RequestOutputKind)
    )
    text = final.outputs[0].text
    assert len(delta) > 1
    assert "".join(output.outputs[0].text for output in delta) == cumulative[-1].outputs[0].text == text
    assert all(text.startswith(output.outputs[0].text) for output in cumulative)
    assert [output.finished for output in delta] == [False] * (len(delta) - 1) + [True]


def test_abort_ends_a_stream_and_closing_one_frees_its_blocks(engine):
    async def scenario():
        aborted, closed = (engine.generate("a", greedy(500, n=20, temperature=1), name) for name in "xy")
        await anext(aborted), await anext(closed)
        with pytest.raises(InputError, match="already running"):
            await anext(engine.generate("a", greedy(), "x"))
        await closed.aclose()
        await engine.abort("x")
        return (await collect(aborted))[-1]

    last = asyncio.run(scenario())
    assert {each.finish_reason for each in last.outputs} == {"abort"}
    assert (engine.stats().used_blocks, engine.stats().running) == (0, 0)


def test_a_reader_that_stalls_holds_up_no_one_and_misses_nothing(engine):
    async def scenario():
        slow = engine.generate("a", greedy(50, output_kind=RequestOutputKind.DELTA))
        first = await anext(slow)
        await collect(engine.generate("b", greedy(400, temperature=1)))
        return [first, *await collect(slow)]

    outputs = asyncio.run(scenario())
    assert len(outputs) <= 2
    assert sum(len(output.outputs[0].token_ids) for output in outputs) == 50


def test_a_lost_device_fails_every_waiting_and_later_request(engine, monkeypatch):
    def lost(*arguments):
        raise EngineDeadError("the device is lost")

    monkeypatch.setattr(Runner, "forward", lambda *arguments: 1 / 0)
    monkeypatch.setattr(Runner, "check_device", lost)
    for _ in range(2):
        errors = together(*(engine.generate(one, greedy()) for one in mixed()))
        assert all(isinstance(error, EngineDeadError) and "device is lost" in str(error) for error in errors)
    assert engine.errored


def test_an_abort_during_intake_holds_and_an_id_can_be_reused_at_once(engine):
    async def scenario():
        early = asyncio.create_task(collect(engine.generate("a", greedy(500, n=50, temperature=1), "x")))
        await asyncio.sleep(0)
        await engine.abort("x")
        assert (await early)[-1].outputs[0].finish_reason == "abort"
        for _ in range(10):
            stream = engine.generate("a", greedy(500), "x")
            assert (await anext(stream)).request_id == "x"
            await stream.aclose()

    asyncio.run(scenario())
