"""Answers the command line's questions: a JSON line for each, on standard input and output."""

import gc
import json
import os
import sys
from typing import Any


def _answer(question: dict[str, Any]) -> Any:
    from . import h100  # noqa: F401  First, before anything can import vLLM.

    if "words" in question:
        from .command_line import read_command

        return read_command(question["words"])
    from .sizes import sizes_of

    given = {name: value for name, value in question["arguments"].items() if value is not None}
    return sizes_of(question["fields"], given)


def main() -> None:
    gc.disable()  # It would walk all of vLLM's modules again and again.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    for line in sys.stdin:
        try:
            reply = {"answer": _answer(json.loads(line))}
        except Exception as error:  # Any of vLLM's models may raise anything.
            is_worded = isinstance(error, ValueError) or type(error).__module__ != "builtins"
            reply = {"error": (is_worded and str(error)) or repr(error)}
        print(json.dumps(reply), file=answers, flush=True)
    os._exit(0)  # Tearing vLLM down takes seconds.


if __name__ == "__main__":
    main()
