"""`mixpass explain`"""

import argparse

import mixpass
from mixpass.cli.loading import load_model
from mixpass.cli.progress import waiting


def run(arguments: argparse.Namespace) -> int:
    model = load_model(arguments)
    with waiting("Tracing"):
        report = mixpass.explain(model)
    print(report)
    return int(not report.supported)
