"""`mixpass explain`"""

import argparse

import mixpass
from mixpass.cli.loading import load_model
from mixpass.cli.progress import waiting
from mixpass.cli.tokenizer import pass_over_tokenizer


def run(arguments: argparse.Namespace) -> int:
    pass_over_tokenizer(arguments, "explain reads no text")
    if arguments.dump:
        arguments.dump.mkdir(parents=True, exist_ok=True)  # A bad path fails before the model loads.
    model = load_model(arguments)
    with waiting("Tracing"):
        report = mixpass.explain(model, arguments.passes, arguments.dump)
    print(report)
    return int(not report.supported)
