"""The report. Its sums are checked on journals that are written here, so that every time is known."""

from html.parser import HTMLParser
from pathlib import Path

from support import covey, hold, wait_for

from covey.model.journal_records import Began, Clock, Ended, Finished, RunCounts, Submitted
from covey.model.nodes import Capacity, Node
from covey.model.task_spec import GPU, Failure, Function, Needs, Submission, Template
from covey.report.html_page import make_report
from covey.store.journal import JournalWriter
from covey.store.run_directory import RunConfig, RunDir

T = 1.7e9
MINUTE, GIB = 60, 1 << 30


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.texts.append(data)

    def is_inert(self):
        """It runs nothing and loads nothing."""
        links = {value for name, value in self.attributes if name in ("href", "src") or name.startswith("on")}
        return links == {"data:,"} and not self.tags & {"script", "img", "iframe"} and "url(" not in self.text


def tasks(name, count=1, after=(), **needs):
    return Submission(Template(Function(b"", name), needs=Needs(**needs)), count, index=(0, 1), after=after)


def ran(id, start, *ends, **others):
    return Finished(id, 0, 1, T + start, [T + end for end in ends], **others)


def report_of(folder, submitted, incarnations, capacity):
    """Write journals and report on them. Each incarnation is its journal's name, start, end and attempts."""
    run = RunDir.create(folder / "run", RunConfig())
    journals = {"root.1": [Clock(T), Submitted(1, 0, submitted)]}
    for name, start, end, attempts in incarnations:
        journals[name] = [Clock(T + start, capacity), *attempts, Clock(T + end)]
        finished = (each for each in attempts if isinstance(each, Finished))
        journals["root.1"] += [Ended(each.first, each.end, 0, each.failure) for each in finished]
    for name, records in journals.items():
        writer = JournalWriter(run / f"journal/{name}")
        for record in records:
            writer.append(record)
        writer.flush()
    ended = [each for each in journals["root.1"] if isinstance(each, Ended)]
    failed, done = (sum(e.end - e.first for e in ended if bool(e.failure) == bad) for bad in (True, False))
    if failed + done == sum(each.count for each in submitted):
        names = dict.fromkeys(name.partition(".")[0] for name, *_ in incarnations)
        nodes = [Node(name, "launcher", state="stopped", capacity=capacity) for name in names]
        run.publish(0, RunCounts("failed" if failed else "done", done=done, failed=failed), nodes)
    html, findings = make_report(run)
    return Page(html), [fact for fact, _ in findings], len(html)


def test_it_finds_the_long_tasks_and_what_another_order_would_have_saved(tmp_path):
    """On 4 cores, 48 tasks of 5 minutes and then one of an hour: 120 minutes, where 75 would do."""
    short = [ran(1 + 12 * core, 0, *range(5 * MINUTE, 61 * MINUTE, 5 * MINUTE)) for core in range(4)]
    incarnations = [("n1.1", 0, 120 * MINUTE, [*short, ran(49, 60 * MINUTE, 120 * MINUTE)])]
    page, findings, _ = report_of(tmp_path, [tasks("short", 48), tasks("long")], incarnations, Capacity(4))
    assert findings == [
        "38% of core-hours were idle behind 1 long task; longest-first would have saved 0:45:00 (simulated)."
    ]
    assert "|core-hours|8|cores in use|62%|" in page.text
    assert "|short|48|0|80%|0:05:00|0:05:00|0:05:00|0:05:00|" in page.text and page.is_inert()


def test_it_finds_the_critical_path_and_what_was_asked_for_in_vain(tmp_path):
    submitted = [tasks("split"), tasks("fit", 2, after=((1, 1),), cores=2, gpus=GPU, memory=8 * GIB)]
    submitted += [tasks("join", after=((2, 2),))]
    fits = [ran(2, 10, 30, usage=[(10.0, GIB)]), ran(3, 10, 50, usage=[(20.0, GIB // 2)])]
    incarnations = [("n1.1", 0, 60, [ran(1, 0, 10), *fits, ran(4, 55, 60)])]
    page, findings, _ = report_of(tmp_path, submitted, incarnations, Capacity(4, 2, 16 * GIB))
    assert findings == [
        "29% of core-minutes were idle while tasks waited for their dependencies.",
        "A chain of 3 tasks took 55s of 0:01:00.",
        "The GPUs were idle for 50% of their time.",
        "Tasks of fit held 2 cores each, and used 0.5.",
        "Tasks of fit asked for 8G of memory, and used at most 1G.",
    ]
    assert "|56% tasks|8% idle, tasks ready|29% idle, dependencies|6% idle, last tasks|" in page.text
    assert "|1|split|0s|10s|3|fit|0s|40s|4|join|5s|5s" in page.text


def test_it_leaves_out_the_time_between_two_allocations_and_counts_what_was_cut_off(tmp_path):
    incarnations = [
        ("n1.1", 0, 30, [ran(1, 0, 20), Began(2, 0, 1, T + 20)]),
        ("n1.2", 9000, 9010, [ran(3, 9000, 9010)]),
    ]
    page, findings, _ = report_of(tmp_path, [tasks("step", 3)], incarnations, Capacity(1))
    assert "|time|40s|" in page.text and "1 lost" in page.text and "|step|3|0|" in page.text
    assert findings[:2] == [
        "The run stopped with 1 task still to run.",
        "25% of core-seconds went to attempts that failed or were stopped.",
    ]


def test_it_stays_small_for_a_million_tasks_on_many_nodes_and_names_a_bad_node(tmp_path):
    broken = Failure("exit", "exited with status 1", 1, node="n500")
    incarnations = [(f"n{at}.1", 0, 2000, [ran(1 + 2000 * at, 0, *range(1, 2001))]) for at in range(500)]
    incarnations.append(("n500.1", 0, 2000, [ran(10**6 + 1 + at, at, at + 1, failure=broken) for at in range(2000)]))
    page, findings, size = report_of(tmp_path, [tasks("step", 10**6 + 2000)], incarnations, Capacity(1))
    assert size < 200_000 and "|tasks|1,002,000|failed|2,000|" in page.text
    assert "2,000 of 2,000 failed attempts were on one of 501 nodes, n500." in findings


def test_names_and_output_stay_text(workdir):
    name, said = '<img src=x onerror="alert(1)">`&amp;', "</pre></style><script>alert(2)</script>"
    line = f"printf '\\377\\033[31m{said}' >&2; exit 1"
    covey("run", "--dir", "<i>run", "--name", name, "--shell", line, status=1)
    done = covey("report", "--dir", "<i>run")
    assert done.stdout == f"{workdir}/<i>run/report.html\n" and "Task 1 failed (exit)" in done.stderr
    page = Page(Path("<i>run/report.html").read_text())
    assert page.is_inert() and name in page.texts and said in page.text and "covey: <i>run" in page.texts
    assert "\x1b" not in page.text
    assert "name a file" in covey("report", "--dir", "<i>run", "-o", "absent/a.html", status=2).stderr


def test_a_live_run_has_a_report_from_the_start(ens):
    def report():
        return Page(covey("report", "--dir", "run", "-o", "-").stdout).text

    assert "|tasks|0|" in report()
    held = ens.submit(hold, "gate")
    ens.submit(abs, held)
    wait_for(lambda: "Running: 0 of 2 done, 1 running, 1 waiting." in (text := report()) and "task 1: hold" in text)
    Path("gate").touch()
