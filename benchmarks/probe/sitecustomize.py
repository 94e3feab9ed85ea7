"""Python loads this module into the real processes that `calibrate.py fit` and `root_load.py` start.

It counts the steps that each machine takes, and appends the counts with its CPU time to a file for that process.
"""

import json
import os
import sys
import time
from collections import Counter

SECONDS_BETWEEN_LINES = 0.25


class Probe:
    """Counts the steps of one kind of machine. Each count is named for the field of Costs that it is to fit."""

    def __init__(self, folder, is_launcher):
        self._folder = folder
        self._is_launcher = is_launcher
        self._counts = Counter()
        self._children = set()
        self._turn_has_messages = False
        self._last_turn = 0.0
        self._next_line = 0.0
        # A node is its guardian's fork, and its CPU clock begins again. The time before that belongs to its start-up.
        self._cpu_seconds_before_fork = 0.0
        os.register_at_fork(before=self._note_fork)

    def _note_fork(self):
        if not self._cpu_seconds_before_fork:
            self._cpu_seconds_before_fork = time.process_time()

    def count(self, event, actions, now):
        counts = self._counts
        kind = type(event)
        if kind is e.BatchProgressed:
            counts["executor_report"] += 1
        elif kind is e.ParentSent:
            self._count_packet(event.packet, "block")
        elif kind is e.ChildSent:
            self._children.add(event.packet.node)
            self._count_packet(event.packet, "child_message")
            counts["messages"] += len(event.packet.messages)
        elif kind is e.ClientSent:
            counts["block"] += sum(len(getattr(request, "submissions", ())) for request in event.requests)
            self._turn_has_messages = True
        elif kind is e.TurnEnded:
            self._count_turn(now)
            self._count_actions(actions)
            if now > self._next_line:
                self._write_line(now)

    def count_writes_of(self, journal_class):
        hand_over = journal_class._hand_over

        def count_and_hand_over(journal):
            self._counts["journal_write"] += bool(journal._records)
            hand_over(journal)

        journal_class._hand_over = count_and_hand_over

    def _count_packet(self, packet, cost_of_message):
        self._counts["packet"] += 1
        self._counts[cost_of_message] += len(packet.messages)
        if packet.messages:
            self._turn_has_messages = True

    def _count_turn(self, now):
        counts = self._counts
        counts["launcher_turn" if self._is_launcher else "manager_turn"] += 1
        if self._turn_has_messages:
            counts["child"] += len(self._children)
        counts["cold_turn"] += min(1, (now - self._last_turn) / CACHE_COOLING_SECONDS)
        self._turn_has_messages = False
        self._last_turn = now

    def _count_actions(self, actions):
        counts = self._counts
        for action in actions:
            kind = type(action)
            if kind is e.StartBatch:
                counts["batch_start"] += 1
            elif kind is e.SendUp:
                counts["packet"] += 1
            elif kind is e.SendDown:
                counts["packet"] += 1
                counts["block"] += len(action.packet.messages)
                counts["messages"] += len(action.packet.messages)
            elif kind is e.Write:
                counts["journal_record"] += 1

    def _write_line(self, now):
        self._next_line = now + SECONDS_BETWEEN_LINES
        main_thread = time.thread_time()
        all_threads = time.process_time() + self._cpu_seconds_before_fork
        line = {"time": now, "main_thread": main_thread, "all_threads": all_threads, **self._counts}
        with open(f"{self._folder}/{os.getpid()}", "a") as file:
            file.write(json.dumps(line) + "\n")
        self._counts["probe"] += time.thread_time() - main_thread


def instrument(machine_class, probe):
    """Let the probe see every event that a machine of this class handles."""
    handle = machine_class.handle

    def handle_and_count(self, event, now):
        actions = handle(self, event, now)
        probe.count(event, actions, now)
        return actions

    machine_class.handle = handle_and_count


# Workers and tasks inherit the variable too, and must not pay for these imports.
folder = os.environ.get("COVEY_PROBE")
if folder and os.environ["COVEY_PROBED"] in " ".join(sys.orig_argv):
    from covey.core import events as e
    from covey.core.launcher.machine import Launcher
    from covey.core.manager.machine import Manager
    from covey.core.root.machine import Root
    from covey.runtime.grouped_journal import GroupedJournal
    from covey.sim.cpu_costs import CACHE_COOLING_SECONDS

    for machine_class in Manager, Root, Launcher:
        probe = Probe(folder, is_launcher=machine_class is Launcher)
        instrument(machine_class, probe)
    probe.count_writes_of(GroupedJournal)
