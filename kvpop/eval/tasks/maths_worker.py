"""The process that runs math-verify: a JSON pair [answer, reply] a line in, a verdict a line out.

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

    def agree(answer: str, reply: str) -> bool:
        expected = parse(rf"\boxed{{{answer}}}", parsing_timeout=None)
        return verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None)

    # It warns that its own timeouts are off.
    logging.disable(logging.WARNING)
    # The first call builds the parser, which is not the first reply's time to pay.
    agree(r"\frac{1}{2}", r"\boxed{\sqrt{2}}")
    with suppress(ValueError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print("ready", flush=True)
    for line in sys.stdin:
        # SIGPROF has no handler, so the kernel ends the process, even inside one huge multiplication.
        # It counts CPU time, so a busy machine gives the same verdicts.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(agree(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
