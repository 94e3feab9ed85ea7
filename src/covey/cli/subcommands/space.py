"""Use the dataspace of a group from a program in any language. Run the program
with --size N. `put` and `checkpoint` read stdin if they are given no value.
`get`, `read` and `restored` print the value as it was given, and exit with 1 if
there is none: the time ran out, or there is no checkpoint.

examples:
  rank=$(covey space rank) size=$(covey space size)
  covey space put "to $(( (rank + 1) % size ))" "from $rank"
  covey space get --timeout 1m "to $rank"
  covey space checkpoint < state.bin
  covey space restored > state.bin || echo "starting afresh"
"""

import os
import sys
from argparse import Namespace

from covey.cli.parsing import Parser
from covey.executors.dataspace_client import Space
from covey.model.errors import InputError
from covey.model.units import parse_duration

_WORDS = {
    "rank": "",
    "size": "",
    "put": "TAG [VALUE]",
    "get": "TAG",
    "read": "TAG",
    "checkpoint": "[STATE]",
    "restored": "",
}


def configure(parser: Parser) -> None:
    parser.usage = "\n       ".join(f"%(prog)s {verb} {words}".rstrip() for verb, words in _WORDS.items())
    parser.set_defaults(words=[])
    parser.add_argument("verb", choices=list(_WORDS), help="what to do")
    parser.add_argument("items", nargs="*", metavar="TAG, VALUE", help="put them after -- if they begin with a dash")
    parser.add_argument("--timeout", metavar="TIME", help="for get and read: wait no longer than this")


def perform(args: Namespace) -> int:
    verb, words, wanted = args.verb, args.items + args.words, _WORDS[args.verb].split()
    if not wanted.count("TAG") <= len(words) <= len(wanted):
        raise InputError(f"expected `covey space {' '.join([verb, *wanted])}`")
    timeout = None if args.timeout is None else 0.0 if args.timeout == "0" else parse_duration(args.timeout)
    space = Space()
    if verb in ("put", "checkpoint"):
        data = os.fsencode(words[-1]) if len(words) == len(wanted) else sys.stdin.buffer.read()
        space.put(words[0], data) if verb == "put" else space.checkpoint(data)
        return 0
    if verb in ("rank", "size"):
        print(getattr(space, verb), flush=True)
        return 0
    try:
        value = space.restored if verb == "restored" else getattr(space, verb)(words[0], timeout)
    except TimeoutError:
        return 1
    if value is not None:
        sys.stdout.buffer.write(value)
        sys.stdout.buffer.flush()
    return int(value is None)
