"""In a real Jupyter kernel, which is interrupted with its whole process group."""

import re
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager
from support import holders, run_script, status_of, wait_for


class Notebook:
    def __init__(self):
        self.kernel = KernelManager(transport="ipc", ip="kernel")
        self.kernel.start_kernel()
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(90)

    def finish(self, cell):
        """What the cell showed, by MIME type or stream, and the name of its error."""
        shown = {}
        while True:
            message = self.client.get_iopub_msg(timeout=90)
            content = message["content"]
            if message["parent_header"].get("msg_id") != cell:
                continue
            if content.get("execution_state") == "idle":
                return shown
            if message["msg_type"] == "stream":
                shown[content["name"]] = shown.get(content["name"], "") + content["text"]
            shown |= content.get("data", {}) | ({"error": content["ename"]} if "ename" in content else {})

    def run(self, code):
        shown = self.finish(self.client.execute(code))
        assert "error" not in shown, shown
        return shown

    def interrupt(self, code, when):
        cell = self.client.execute(code, stop_on_error=False)
        wait_for(when)
        self.kernel.interrupt_kernel()
        shown = self.finish(cell)
        assert shown["error"] == "KeyboardInterrupt"
        return shown


@pytest.fixture
def notebook(workdir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    monkeypatch.setenv("IPYTHONDIR", str(workdir / "ipython"))
    notebook = Notebook()
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def counts_in(html):
    return dict(zip(re.findall(r"<th>(.*?)</th>", html), re.findall(r"<td>(.*?)</td>", html), strict=True))


def test_an_ensemble_shows_its_state_and_outlives_interrupts(notebook):
    notebook.run("import covey, itertools, pathlib, support\nens = covey.Ensemble(2, dir='a<b>')")
    notebook.run("def square(x):\n    return x * x")
    assert notebook.run("sum(ens.map(square, range(2000)))")["text/plain"] == "2664667000"

    notebook.interrupt("held = ens.submit(support.hold, 'go')\nheld.result()", lambda: holders("go"))
    wait_for(lambda: status_of("a<b>")["tasks"]["running"] == 1)
    html = notebook.run("ens")["text/html"]
    assert "a&lt;b&gt;</code>: running on 1 node, 2 cores" in html
    assert counts_in(html).items() >= {"done": "2,000", "running": "1", "waiting": "0"}.items()

    for number in range(3):  # Most of these land inside `submit`.
        # In Python 3.11, a loop that ends with an `if` has a jump with no line. IPython cannot show an interrupt there.
        code = f"""for n in itertools.count():
            if n == 300: pathlib.Path('{number}').touch()
            futures[n] = ens.submit(square, n)"""
        notebook.interrupt(f"futures = {{}}\n{code}", Path(str(number)).exists)
        assert notebook.run("all(f.result() == n * n for n, f in futures.items())")["text/plain"] == "True"

    waiting = "with ens:\n    pathlib.Path('inside').touch()\n    held.result()"
    assert "the run goes on" in notebook.interrupt(waiting, Path("inside").exists)["stderr"]
    Path("go").touch()
    assert notebook.run("held.result()")["text/plain"] == str(*holders("go"))
    notebook.run("ens.shutdown()")
    assert ": done</div>" in notebook.run("ens")["text/html"]


def test_an_interrupt_of_the_whole_group_spares_a_root_that_is_still_starting(workdir):
    source = """
        import os, signal, covey
        signal.signal(signal.SIGINT, lambda *_: None)
        with covey.Ensemble(1) as ens:
            os.killpg(0, signal.SIGINT)
            print(ens.submit(signal.pthread_sigmask, signal.SIG_BLOCK, ()).result())
    """
    assert run_script(source, start_new_session=True) == "set()\n"
