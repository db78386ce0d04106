"""From a request body to `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from tilewise.contract.errors import InputError
from tilewise.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tilewise.server.protocol import ChatBody, CompletionBody, GenerationBody, Sampling


def sampling_params(body: ChatBody | CompletionBody, defaults: Mapping[str, Any]) -> SamplingParams:
    """`defaults` are the checkpoint's. The outputs are deltas."""
    if body.stream and body.prompt_logprobs is not None:
        raise InputError("prompt_logprobs is not supported with stream=true")
    fields = {
        **defaults,
        **{name: getattr(body, name) for name in body.model_fields_set & Sampling.model_fields.keys()},
    }
    if isinstance(body, ChatBody):
        longest = body.max_completion_tokens
        fields["max_tokens"] = fields.get("max_tokens") if longest is None else longest
        fields["logprobs"] = body.top_logprobs if body.logprobs else None
    else:
        fields["max_tokens"] = 1 if body.only_scores else 16 if body.max_tokens is None else body.max_tokens
        fields["logprobs"] = body.logprobs
        if body.echo:
            fields.setdefault("prompt_logprobs", body.logprobs)
    return SamplingParams(**fields, structured_outputs=_form(body), output_kind=RequestOutputKind.DELTA)


def _form(body: GenerationBody) -> StructuredOutputsParams | None:
    """Three generations of clients have three ways to ask for one."""
    given = body.structured_outputs.model_dump(by_alias=True, exclude_none=True)
    asked = {"structured_outputs": given} if given else {}
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            asked[f"guided_{kind}"] = {kind: value}
    if body.response_format and body.response_format.type != "text":
        schema = body.response_format.json_schema
        asked["response_format"] = {"json": schema.definition} if schema else {"json_object": True}
    if len(asked) > 1:
        raise InputError(f"{' and '.join(asked)} each give the answer a form; keep one")
    return next((StructuredOutputsParams(**fields) for fields in asked.values()), None)
