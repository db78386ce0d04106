"""Answer every row of a folder, a CSV or JSONL file, or an OpenAI batch. The same command resumes."""

import argparse
import sys
from pathlib import Path

from tilewise.batch.options import AnswerArgs, InputArgs
from tilewise.cli.flags import add_flags, given
from tilewise.engine_args import EngineArgs

_SOME_FAILED = 3  # 1 is a job that stopped, and 2 a wrong flag


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help="a folder of images, or a CSV or JSONL file; a path or a URL")
    parser.add_argument("-o", "--output", required=True, type=Path, help="The JSONL file of results.")
    parser.add_argument("--retry-failed", action="store_true", help="Run the rows that have an error line again.")
    parser.add_argument("--ray", action="store_true", help="Run one engine on each GPU or node of a Ray cluster.")
    parser.add_argument(
        "--schema", dest="json_schema", default=argparse.SUPPRESS, metavar="FILE", help="The same as --json-schema."
    )
    add_flags(parser, AnswerArgs, "answers")
    add_flags(parser, InputArgs, "tables")
    add_flags(parser, EngineArgs, "engine")


def run(arguments: argparse.Namespace) -> int:
    from tilewise.batch.inputs import Input
    from tilewise.batch.job import Answerer, run_job

    def start(engine: EngineArgs, args: AnswerArgs, base: str) -> Answerer:
        if arguments.ray:
            from tilewise.batch.ray_pool import RayPool

            return RayPool(engine, args, base)
        from tilewise.batch.worker import Worker

        return Worker(engine, args, base)

    engine, args = EngineArgs(**given(arguments, EngineArgs)), AnswerArgs(**given(arguments, AnswerArgs))
    source = Input(arguments.input, InputArgs(**given(arguments, InputArgs)))
    try:
        summary = run_job(source, arguments.output, engine, args, start, retry_failed=arguments.retry_failed)
    except KeyboardInterrupt:
        print("tilewise: stopped; the same command resumes", file=sys.stderr)
        raise
    outcome = (
        f"{summary.failed:,} failed; see their lines, then add --retry-failed" if summary.failed else "none failed"
    )
    print(
        f"{arguments.output}: {summary.total:,} rows, {summary.answered_now:,} in this run; {outcome}", file=sys.stderr
    )
    return _SOME_FAILED if summary.failed else 0
