"""Says how each model is recognised, how long that takes, and whether its chat template alone would do.

    python -m benchmarks.recognition MODEL...

The time has the start of the process that tries grammars in it, and leaves out loading the tokenizer.
"""

import argparse
import time

from deployments.generate.grammar.probe import probe
from deployments.preprocess.capabilities import _load_template
from serve_app.build.resolve import resolve
from serve_app.recognition import recognise
from serve_app.settings.application import ModelSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a hub id or a folder")
    for source in parser.parse_args().models:
        model = resolve(ModelSettings(source=source), "vllm")
        probe.stop()
        _load_template.cache_clear()
        started = time.perf_counter()
        spec = recognise(model, is_named=False).model.spec
        seconds = time.perf_counter() - started
        alone = recognise(model, is_named=False, use_built_in=False).model.spec.recognised_by
        print(f"{source[-40:]:40} {spec.family:13} {spec.recognised_by:18} {seconds:.2f} s  without built-ins: {alone}")


if __name__ == "__main__":
    main()
