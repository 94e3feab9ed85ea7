"""Write a report of a run as one HTML file that works offline, and print its path.
It shows where the time went, the critical path, failures by cause, and the
resources that tasks requested and used. The run need not have ended.

examples:
  covey report
  covey report --dir campaign -o campaign.html
"""

import os
from argparse import Namespace

from covey.cli.parsing import Parser
from covey.cli.terminal import print_message, print_results
from covey.model.errors import InputError
from covey.report.html_page import make_report
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="or - for stdout (default: report.html in the run)")


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    path = run / "report.html" if args.output is None else args.output
    folder = os.path.dirname(path) or "."
    if not path or os.path.isdir(path) or not os.path.isdir(folder):
        raise InputError(f'cannot write "{path}"; name a file in a directory that exists')
    page, findings = make_report(run)
    if path == "-":
        print_results([page])
        return 0
    with open(path, "w", encoding="utf-8") as file:
        file.write(f"{page}\n")
    for finding in findings:
        print_message(finding.fact)
    print_results([path])
    return 0
