"""The engine for scripts and notebooks. It runs in the thread that calls it."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from tqdm.auto import tqdm

from tilewise.contract.errors import InputError, RequestError
from tilewise.contract.plan import ImageEmbeddings
from tilewise.engine.engine import Result, Work, is_last
from tilewise.engine.startup import start
from tilewise.engine.stats import Stats
from tilewise.engine_args import DEFAULT_MODEL, EngineArgs
from tilewise.frontend import Frontend
from tilewise.intake.chat import Chat, Messages
from tilewise.intake.lora import LoRARequest
from tilewise.intake.prompts import Prompt
from tilewise.outputs import RequestOutput
from tilewise.sampling_params import RequestOutputKind, SamplingParams

_Params = SamplingParams | Sequence[SamplingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(Frontend):
    """Takes the fields of `EngineArgs`. Calls from several threads take turns.

    Each method returns one result per input, in order. Bad input raises `InputError` before any model work. A fault
    found later is raised once the other requests are done, with all results in its `outputs`. With
    `return_exceptions=True` nothing is raised, and each error stands in its request's place.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, **options: Any) -> None:
        args = EngineArgs(model=model, **options)
        if args.data_parallel_size > 1:
            raise ValueError("data_parallel_size is for AsyncLLM, `tilewise serve` and `tilewise batch`, not for LLM")
        intake, self._engine = start(args)
        super().__init__(args, intake)
        self._turn = threading.Lock()
        self._ids = itertools.count()

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        return_exceptions: Literal[False] = False,
    ) -> list[RequestOutput]: ...
    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        return_exceptions: bool,
    ) -> Sequence[RequestOutput | RequestError]: ...
    def generate(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        return_exceptions: bool = False,
    ) -> Sequence[RequestOutput | RequestError]:
        """Continues raw prompts, which hold one placeholder for each image."""
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._run(self._requests(prompts, sampling_params, lora_request), use_tqdm, return_exceptions)

    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[RequestOutput]: ...
    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        *,
        return_exceptions: bool,
        **options: Any,
    ) -> Sequence[RequestOutput | RequestError]: ...
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Sequence[RequestOutput | RequestError]:
        """Answers one conversation or a list of them, in OpenAI's format. `options` are the fields of `Chat`."""
        several = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Any = messages if several else [messages]
        chats = [Chat.of(conversation, options) for conversation in conversations]
        return self._run(self._requests(chats, sampling_params, lora_request), use_tqdm, return_exceptions)

    @overload
    def embed_images(
        self,
        images: object,
        *,
        mm_processor_kwargs: dict[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[ImageEmbeddings]: ...
    @overload
    def embed_images(
        self,
        images: object,
        *,
        mm_processor_kwargs: dict[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        return_exceptions: bool,
    ) -> Sequence[ImageEmbeddings | RequestError]: ...
    def embed_images(
        self,
        images: object,
        *,
        mm_processor_kwargs: dict[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        return_exceptions: bool = False,
    ) -> Sequence[ImageEmbeddings | RequestError]:
        """Encodes each image as if it were alone in a prompt. Each result is accepted wherever an image is."""
        items = images if isinstance(images, list | tuple) else [images]
        tasks = [partial(self.intake.image, item, mm_processor_kwargs, lora_request) for item in items]
        results, options = self._run(tasks, use_tqdm, return_exceptions), deepcopy(mm_processor_kwargs)
        return [replace(each, options=options) if isinstance(each, ImageEmbeddings) else each for each in results]

    def stats(self) -> Stats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Ends the engine and any other ranks. That also happens when the object is collected."""
        self._engine.close()

    def reset_prefix_cache(self) -> None:
        """Empties the prefix, image and tile caches."""
        with self._turn:
            self._engine.reset()

    def _requests(self, prompts: Sequence[Prompt | Chat], params: _Params, lora: _Adapters) -> list[Callable[[], Work]]:
        columns: list[Sequence[Any]] = [prompts]
        for name, value in (("sampling_params", params), ("lora_request", lora)):
            columns.append(value if isinstance(value, list | tuple) else [value] * len(prompts))
            if len(columns[-1]) != len(prompts):
                raise InputError(f"{len(prompts)} prompts, but {len(columns[-1])} {name}; give one, or one for each")
        return [partial(self._request, *row) for row in zip(*columns, strict=True)]

    def _request(self, prompt: Prompt | Chat, params: SamplingParams | None, lora: LoRARequest | None) -> Work:
        request = self.intake.request(prompt, params, lora)
        request.params.output_kind = RequestOutputKind.FINAL_ONLY  # its own copy
        return request

    def _run(self, tasks: Sequence[Callable[[], Work]], use_tqdm: bool, return_exceptions: bool) -> list[Any]:
        taken = self._take_in(tasks, return_exceptions)
        ids = [str(next(self._ids)) for _ in taken]
        results: dict[str, Result] = {id_: t for id_, t in zip(ids, taken, strict=True) if isinstance(t, RequestError)}
        bar = tqdm(total=len(taken), initial=len(results), desc="Requests", unit="request", disable=not use_tqdm)
        with self._turn, bar:
            self._serve(
                {i: t for i, t in zip(ids, taken, strict=True) if not isinstance(t, RequestError)}, results, bar
            )

        ordered: list[Any] = [results[id_] for id_ in ids]
        errors = {index: result for index, result in enumerate(ordered) if isinstance(result, RequestError)}
        for index, error in errors.items():
            error.index = index
        if errors and not return_exceptions:
            first = errors[min(errors)]
            first.outputs = ordered
            raise first
        return ordered

    def _take_in(self, tasks: Sequence[Callable[[], Work]], return_exceptions: bool) -> list[Work | RequestError]:
        """Hashing images and tokenizing release the GIL, so threads help."""

        def attempt(index: int) -> Work | RequestError:
            try:
                return tasks[index]()
            except RequestError as error:
                if return_exceptions:
                    return RequestError.wrap(error)
                error.index = index
                raise

        threads = ThreadPoolExecutor(self._engine.limits.image_threads, "tilewise-intake")
        try:
            return list(threads.map(attempt, range(len(tasks))))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _serve(self, works: Mapping[str, Work], results: dict[str, Result], bar: "tqdm[Any]") -> None:
        engine = self._engine
        engine.check()
        if engine.busy:  # a second Ctrl-C cut the reset below short
            engine.reset()
        try:
            for id_, work in works.items():
                engine.add(id_, work)
            while engine.busy:
                for id_, result in engine.step():
                    earlier = results.get(id_)
                    if isinstance(result, RequestOutput) and isinstance(earlier, RequestOutput):
                        earlier.extend(result)
                    else:
                        results[id_] = result
                    if is_last(result):
                        bar.update()
        except BaseException:
            engine.reset()
            raise
