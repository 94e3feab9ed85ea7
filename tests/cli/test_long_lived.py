"""How `status`, `why` and the report show actors, services and progress."""

import sys
from pathlib import Path

from rich.console import Console
from support import covey as cli
from support import hold, status_of, wait_for

import covey
from covey.cli.display.live_view import LiveView
from covey.store.run_directory import RunDir


class Counter:
    def double(self, x):
        return 2 * x


def train():
    covey.current().progress({"loss": 0.25, "note": "<b>\x1b[2J"})
    hold("gate")


def test_the_views_show_actors_and_services_with_their_load_and_the_progress_of_tasks(workdir):
    with covey.Ensemble(3, dir="run") as ens:
        counter = ens.actor(Counter)
        web = ens.service([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"])
        address = web.result()
        assert sum(counter.double(n).result() for n in range(1200)) == 1200 * 1199
        ens.submit(train)
        wide = ens.options(cores=2).submit(lambda handle: None, counter)
        wait_for(lambda: "can start" in (shown := cli("status", "--dir", "run").stdout) and "1,200" in shown)
        wait_for(lambda: status_of("run")["progress"])
        status = status_of("run")
        assert [(each["kind"], each["calls"], each["address"]) for each in status["services"]] == [
            ("actor", 1200, ""),
            ("service", 0, address),
        ]
        assert status["progress"]["3"].startswith("{'loss': 0.25")
        view = LiveView(RunDir("run"))
        view.refresh()
        console = Console(width=160, height=40, record=True)
        console.print(view.frame(console))
        for shown in (console.export_text(), cli("status", "--dir", "run").stdout):
            assert "actor 1 (Counter) serves on n1" in shown and f"at {address}" in shown and "'loss': 0.25" in shown
        assert "It waits for room: no task with cores=2 can start" in cli("why", wide.id, "--dir", "run").stdout
        wide.cancel()
        Path("gate").touch()
    assert "served until it was ended" in cli("why", 1, "--dir", "run").stdout
    cli("report", "--dir", "run", "--output", "report.html")
    page = Path("report.html").read_text()
    assert all(text in page for text in ("Actors and services", ">1,200<", address, "'loss': 0.25, 'note': '&lt;b&gt;"))
    assert status_of("run")["services"] == []
