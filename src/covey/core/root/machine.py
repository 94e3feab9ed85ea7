"""The root: it takes clients' requests, keeps the list of nodes, and ends the run. Its tasks are in lifecycle.py.

- A submission is acknowledged after its record, and stands on its own there: a resumed run has no client to ask.
- While a client is far behind with its results, no task starts.
- The run stops, and can be resumed, once a task is left that none of the remaining nodes or pilots could run.
- Exit is the last action. Whatever comes after it is ignored.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from covey.core.dependency_graph import Graph
from covey.core.events import (
    Action,
    ChildExited,
    ChildSent,
    ClientLeft,
    ClientSent,
    Event,
    Exit,
    Interrupted,
    NodeJoined,
    NodeLeft,
    PilotsPolled,
    PilotSubmitted,
    ReadTickets,
    TicketsChanged,
    TurnEnded,
    Write,
    WriteStatus,
)
from covey.core.replay import ReplayedState
from covey.core.root.clients import Client
from covey.core.root.lifecycle import Lifecycle
from covey.core.root.named_resources import throttle_size
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import ContextDefined, RunCounts, RunState, TreeConfig
from covey.model.nodes import Node
from covey.model.task_spec import Submission

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner

_NO_TIME = "its allocation has no time for the tasks that are left"


class Root:
    def __init__(
        self,
        node: Node,
        incarnation: int,
        settings: TreeConfig,
        history: ReplayedState,
        now: float,
        steering: "PolicyRunner | None" = None,
    ) -> None:
        self._actions: list[Action] = []
        tasks = self._tasks = Lifecycle(node, incarnation, settings, self._heard, self._actions, now, steering)
        self._below, self._graph, self._clients, self._nodes = tasks.below, tasks.graph, tasks.clients, tasks.nodes
        self._fleet, self._prospects = tasks.fleet, tasks.prospects
        self._wary = bool(settings.chain)  # the nodes are no longer just those that were planned
        self._chained = bool(settings.chain)
        self._paused = self._closing = self._over = False
        self._aborted = ""
        self._tally: RunCounts | None = None
        self._nodes_changed = True
        self._handlers: dict[type, Callable[[Any, float], object]] = {
            TurnEnded: self._on_drained,
            ClientSent: self._on_client_sent,
            ClientLeft: lambda event, _: self._clients.present.pop(event.client, None),
            ChildSent: self._on_child_sent,
            PilotSubmitted: self._fleet.on_submitted,
            PilotsPolled: self._fleet.on_polled,
            ChildExited: lambda event, now: self._below.child_exited(event.name, now),
            TicketsChanged: lambda event, _: self._on_tickets_changed(event.any_valid),
            NodeJoined: self._on_arrived,
            NodeLeft: lambda event, _: self._below.remove_child(event.name),
            Interrupted: lambda event, _: self._close(event.reason),
        }
        self._requests: dict[type, Callable[[Any, int], None]] = {
            r.Submit: self._on_submit,
            r.Seen: lambda request, client: self._clients.present[client].seen(request.count),
            r.DefineContext: self._on_define,
            m.Mark: self._on_mark,
            m.Cancel: lambda request, _: tasks.mark(request.spans, request.cancellation),
            m.ReleaseCores: lambda request, _: tasks.release_cores(request.spans),
            m.Signal: lambda request, _: self._below.signal(request),
            r.Watch: self._on_watch,
            r.Wait: self._clients.wait,
            r.Update: self._on_update,
            r.Close: self._on_close,
            r.ReloadTickets: self._on_reload_tickets,
            r.AddPilot: self._on_add_pilot,
            r.CancelPilots: self._on_cancel_pilots,
        }
        self._fleet.resume(settings.offers, history, now)
        self._prospects.is_open = settings.invites
        tasks.resume(history)
        if settings.invites:
            self._on_tickets_changed(True)

    @property
    def alarm(self) -> float:
        tasks = self._tasks
        return min(self._below.alarm, tasks.agenda.alarm, tasks.replicas.alarm if tasks.replicas else math.inf)

    def handle(self, event: Event, now: float) -> list[Action]:
        if not self._over:
            self._tasks.agenda.now = now
            self._handlers[type(event)](event, now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def check(self) -> None:
        if not self._over:
            self._tasks.check()

    # From clients.

    def _on_client_sent(self, event: ClientSent, now: float) -> None:
        if event.client not in self._clients.present:
            self._clients.present[event.client] = Client()
        for request in event.requests:
            if not self._over:
                self._requests[type(request)](request, event.client)

    def _on_mark(self, request: m.Mark, client: int) -> None:  # TRANSITIONAL
        if request.mark == m.LEND:
            self._tasks.release_cores(request.spans)
        elif request.mark & m.KILL:
            self._tasks.mark(request.spans, m.KILLING)
        else:
            self._tasks.mark(request.spans, m.Cancellation("withdraw", bool(request.mark & m.HALT)))

    def _on_define(self, request: r.DefineContext, client: int) -> None:
        if not self._below.has_context(request.context.key):
            self._below.add_context(request.context)
            self._actions.append(Write(ContextDefined(request.context)))

    def _on_submit(self, request: r.Submit, number: int) -> None:
        client, graph = self._clients.present[number], self._graph
        first, count = graph.next_id, sum([tasks.count for tasks in request.tasks])
        for tasks in request.tasks:
            if tasks.after and (bad := [id + n - 1 for id, n in tasks.after if id >= 0 and not 0 < id <= first - n]):
                client.outbox.append(r.Refused(f"there is no task {bad[0]} to wait for"))
                return
            if tasks.template.when and (reason := self._tasks.agenda.why_not(tasks.template)):
                client.outbox.append(r.Refused(reason))
                return
        client.outbox.append(r.Accepted(first))
        if not count:
            return
        client.number(first, count)
        graph.next_id += count
        resolved = [_resolve(tasks, client, graph, first, request.max_failures) for tasks in request.tasks]
        id = first
        for at, tasks in enumerate(resolved):
            if tasks.template.when:
                resolved[at] = self._tasks.agenda.resolve(tasks, id, number, client.resolve)
            id += tasks.count
        if resolved[0].template.collect:
            graph.listen(first, graph.next_id, number)
        self._tasks.submit(first, resolved, request.max_failures)

    def _on_watch(self, request: r.Watch, number: int) -> None:
        self._clients.watch(request, number, running=bool(self._tasks.running.get(request.id, request.id + 1)))

    def _on_update(self, request: r.Update, number: int) -> None:
        refusal = self._tasks.update(merge_spans(request.spans), request.change)
        reply = r.Refused(refusal, request.serial) if refusal else r.Answer(request.serial)
        self._clients.present[number].outbox.append(reply)

    def _on_close(self, request: r.Close, number: int) -> None:
        if request.when_done:
            self._closing = True
        else:
            self._close("the run was stopped" if self._graph.live else "")

    def _on_add_pilot(self, request: r.AddPilot, number: int) -> None:
        self._fleet.add(request.offer)
        self._prospects.refresh()
        self._clients.present[number].outbox.append(r.Answer(request.serial))

    def _on_cancel_pilots(self, request: r.CancelPilots, number: int) -> None:
        refusal = self._fleet.cancel(request.names)
        self._prospects.refresh()
        reply = r.Refused(refusal, request.serial) if refusal else r.Answer(request.serial)
        self._clients.present[number].outbox.append(reply)

    def _on_reload_tickets(self, request: r.ReloadTickets, number: int) -> None:
        self._actions.append(ReadTickets())
        self._clients.present[number].outbox.append(r.Answer(request.serial))

    # From nodes that join by themselves.

    def _on_tickets_changed(self, any_valid: bool) -> None:
        self._prospects.is_open = any_valid
        self._prospects.refresh()
        self._below.keep_tasks_back()
        if self._tasks.replicas:
            self._tasks.replicas.nodes_changed()

    def _on_arrived(self, event: NodeJoined, now: float) -> None:
        assert event.node.capacity
        self._below.add_child(event.node.name, now, event.node.capacity)

    # From below.

    def _on_child_sent(self, event: ChildSent, now: float) -> None:
        if not self._below.has_child(event.packet.node):
            self._fleet.admit(event.packet.node, now)
        self._below.receive(event.packet, now)

    def _heard(self, message: m.News) -> None:
        if isinstance(message, m.NodesChanged):
            self._on_changed(message.nodes)
        elif isinstance(message, m.Printed):
            if not self._tasks.replicas:
                self._clients.printed(message)
            elif id := self._tasks.replicas.task_behind(message.id):
                self._clients.printed(replace(message, id=id))
        elif isinstance(message, m.DataspaceRequest):
            self._tasks.replicate().dataspace_called(message, self._tasks.agenda.now)
        elif isinstance(message, m.Aborted):  # The rest of its packet may hold outcomes, so stop when the turn ends.
            self._aborted = self._aborted or message.reason

    def _on_changed(self, nodes: list[Node]) -> None:
        self._nodes_changed = True
        for node in nodes:
            self._tasks.scores.update(node, self._tasks.agenda.now)
            known, self._nodes[node.name] = self._nodes.get(node.name), node
            if node.state in ("lost", "sick") or node.ends or not known or known.capacity != node.capacity:
                self._wary = True
                self._prospects.refresh()
            if node.state == "up" and node.name in self._tasks.retries.sick:
                self._below.send_toward(m.Quarantine(node.name))
        if self._tasks.replicas:
            self._tasks.replicas.nodes_changed()

    # Deciding.

    def _on_drained(self, event: TurnEnded, now: float) -> None:
        self._below.watch(now)
        if self._fleet.changed:
            self._wary = True
            self._prospects.refresh()
            if self._tasks.replicas:
                self._tasks.replicas.nodes_changed()
        if self._wary:
            self._tasks.drop_unfit()
        while self._tasks.advance():
            pass
        if self._closing:
            self._tasks.agenda.give_up_if_stuck()
        if self._fleet.supplies and not self._below.is_recovering and not (self._closing and not self._graph.live):
            self._fleet.advance(now)
            if self._fleet.changed:
                self._prospects.refresh()
                self._tasks.drop_unfit()
        if self._paused != self._clients.overfull:
            self._paused = not self._paused
            self._below.set_paused(self._paused)
        self._clients.answer_if_idle()
        if self._closing and not self._graph.live:
            self._close("")
        elif reason := self._aborted or (self._wary and self._stranded(now)):
            self._close(reason)
        else:
            self._flush("running")

    def _stranded(self, now: float) -> str | None:
        below, supplies = self._below, self._fleet.supplies.values()
        replicas = self._tasks.replicas
        stranded = replicas.stranded_task() if replicas else None
        waiting = below.waiting_shapes()
        if not self._fleet.live and all(supply.spent for supply in supplies) and self._graph.live:
            ends = below.earliest_end()
            idle = not below.has_placed_tasks and (not replicas or stranded or not replicas.has_tasks())
            stalled = self._closing and idle and not any(map(below.could_start, waiting))
            if now >= ends + (4 if below.has_placed_tasks else 0) or (stalled and (self._chained or ends < math.inf)):
                return _NO_TIME
        if self._nodes_changed:  # A manager's queue may hold some too, and nobody would ask for them back.
            waiting |= below.placed_shapes()
        for needs, id in waiting.items():
            if self._prospects.is_stranded(needs):
                return self._why_stranded(id)
        return self._why_stranded(stranded) if stranded else None

    def _why_stranded(self, id: int) -> str | None:
        if spent := [supply.spent for supply in self._fleet.supplies.values() if supply.spent]:
            return f"nothing is left that could run task {id}: {spent[-1]}"
        states = {node.state for node in self._nodes.values()}
        if states & {"lost", "sick"}:
            return f"every node that could run task {id} has been {'lost' if 'lost' in states else 'set aside'}"
        if self._below.own_allocation_ends():
            return None if self._below.has_placed_tasks or not self._closing else _NO_TIME
        # Until the run is closing, a user who has cancelled pilots may be about to add others.
        return f"every pilot that could run task {id} has been cancelled" if self._closing else None

    def _flush(self, state: RunState) -> None:
        self._below.flush(self._actions)
        counts, running = self._graph.counts, self._tasks.running.size if state == "running" else 0
        waiting, reused = self._graph.live - running, self._graph.reused
        tally = RunCounts(
            state, waiting, running, counts["done"] - reused, counts["failed"], counts["cancelled"], reused
        )
        fleet = self._fleet
        if tally != self._tally or self._nodes_changed or fleet.changed:
            nodes = list(self._nodes.values()) if self._nodes_changed else None
            self._actions.append(WriteStatus(tally, nodes, list(fleet.pilots.values()) if fleet.changed else None))
            self._tally, self._nodes_changed, fleet.changed = tally, False, False
        self._clients.flush(self._actions)

    def _close(self, reason: str) -> None:
        self._over = True
        self._fleet.close()
        self._below.stop()
        self._clients.closed(reason)
        for name, node in self._nodes.items():
            self._nodes[name] = node if node.state in ("lost", "sick") else replace(node, state="stopped")
        self._nodes_changed = True
        self._flush("stopped" if self._graph.live else "done" if self._graph.all_done else "failed")
        self._actions.append(Exit(reason))


def _resolve(tasks: Submission, client: Client, graph: Graph, first: int, max_failures: int) -> Submission:
    """Make a submission stand on its own: with absolute ids, and the results that the client has yet to see."""
    template = tasks.template
    if max_failures or template.needs.resources:
        own = tuple((f"{name}@{first}" if throttle_size(name) else name, n) for name, n in template.needs.resources)
        template = replace(template, needs=replace(template.needs, resources=own), cautious=bool(max_failures))
    elif not tasks.after and not tasks.inputs:
        return tasks
    after = tuple(span for id, count in tasks.after for span in client.resolve(id, count))
    inputs = []
    for own_id, value in tasks.inputs:
        id = client.resolve(own_id)[0][0]
        inputs.append((id, value or (client.unseen_value(id) if graph.ended.at(id) == "done" else None)))
    return Submission(template, tasks.count, tasks.args, tasks.index, after, tuple(inputs))
