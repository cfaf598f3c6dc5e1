"""The process that runs math-verify: a JSON list [answer, reply, decimals] a line in, a verdict a line out.

It is run by path and imports nothing of kvpop, so that it starts again quickly after it is killed.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress


def main(seconds: float, memory: int) -> None:
    from math_verify import parse, verify

    def agree(answer: str, reply: str, decimals: int = 6) -> bool:
        expected = parse(rf"\boxed{{{answer}}}", parsing_timeout=None)
        return verify(
            expected, parse(reply, parsing_timeout=None), float_rounding=decimals, timeout_seconds=None
        )

    # It warns that its own timeouts are off.
    logging.disable(logging.WARNING)
    with suppress(ValueError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    # math-verify turns its own failures into "wrong". This also builds the parser before a reply is timed.
    if not agree(r"\frac{1}{2}", r"\boxed{\sqrt{0.25}}"):
        sys.exit("math-verify finds that 1/2 is not the root of 0.25.")
    # Ctrl-C reaches this process too, and its death would be taken for a verdict.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("ready", flush=True)
    for line in sys.stdin:
        # SIGPROF has no handler, so the kernel ends the process, even inside one huge multiplication.
        # It counts CPU time, so a busy machine gives the same verdicts.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(agree(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
