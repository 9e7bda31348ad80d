"""The parser's time for an argument of 1 MB beside one of 100 kB, both fed in pieces of 4 characters.

python -m benchmarks.parser_scaling
"""

import json
import statistics
import sys
import time

from deployments.families import FAMILIES
from deployments.families.spelling import spell_calls
from serve_app.cli.parse import Case

TARGET = 12
REPEATS = 5
LINE = 'if (a < b && c["d"]) { write("row of the log\\n"); }\n'
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


def seconds(family: str, size: int) -> float:
    text = (LINE * (size // len(LINE) + 1))[:size]
    output = spell_calls(FAMILIES[family].calls, [("save", {"text": text})])
    case = Case(family=family, output=output, request={"tools": [{"function": {"name": "save", "parameters": SCHEMA}}]})
    pieces = [output[start : start + 4] for start in range(0, len(output), 4)]
    start = time.process_time()
    parsed = case.parse(pieces)
    used = time.process_time() - start
    assert json.loads(parsed.tool_calls[0].arguments) == {"text": text}
    return used


def main() -> int:
    worst = 0.0
    for family in FAMILIES:
        runs = [(seconds(family, 100_000), seconds(family, 1_000_000)) for _ in range(REPEATS)]
        small, large = map(statistics.median, zip(*runs, strict=True))
        worst = max(worst, large / small)
        print(f"{family:13} {small:5.3f} s  {large:5.3f} s  ratio {large / small:4.1f}", flush=True)
    print(f"worst ratio {worst:.1f} (target: at most {TARGET})")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
