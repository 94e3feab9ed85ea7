import pickle

from covey.data.loader import Loader
from covey.model.journal_records import Ended, Finished, Output, Submitted
from covey.model.task_spec import Submission, Template
from covey.model.value_refs import result_of
from covey.store.task_output import OutputIndex


def test_output_is_found_by_task_and_epoch_across_nodes(run, journal):
    ids = [10**10, 33, 32, 31, 1]
    journal("n1.1", [Output(id, 0, 1, b"%d" % id) for id in ids], [Output(32, 0, 2, b"\xff")])
    journal("n2.1", [Output(32, 1, 1, b"again")])
    outputs = OutputIndex(run)
    outputs.refresh()
    assert list(outputs.ids()) == sorted(ids)
    assert [(part.stream, part.data) for part in outputs.read(32, 0)] == [(1, b"32"), (2, b"\xff")]
    assert [part.data for part in outputs.read(32, None)] == [b"32", b"\xff", b"again"]
    assert [part.data for part in outputs.read(10**10, 0)] == [b"10000000000"]
    assert list(outputs.read(2, None)) == list(outputs.read(500, None)) == []


def test_a_refresh_adds_only_what_is_new_and_outlives_the_directory(run, journal):
    outputs = OutputIndex(run)
    journal("n2.1", [Output(2, 0, 1, b"elsewhere")])
    for data in (b"a", b"b"):
        journal("n1.1", [Output(1, 0, 1, data)])
        outputs.refresh("n1")
    run.remove()
    assert list(outputs.ids()) == [1]
    assert [part.data for part in outputs.read(1, 0)] == [b"a", b"b"]


def test_a_result_is_loaded_by_id(run, journal):
    journal("root.1", [Submitted(1, 0, [Submission(Template(), 2)]), Ended(1, 3, 0)])
    journal(
        "n1.1",
        [Finished(1, 0, 1, 1.0, [2.0], [pickle.dumps({"a": 1})])],
        [Output(2, 0, 1, b"caf\xc3"), Output(2, 0, 2, b"\xff"), Output(2, 0, 1, b"\xa9")],
        [Finished(2, 0, 1, 2.0, [3.0])],
    )
    loader = Loader(run)
    assert loader.load(result_of(1)) == {"a": 1}
    command = pickle.loads(pickle.dumps(loader.load(result_of(2))))
    assert (command.stdout, command.stderr, command.returncode) == ("café", "\ufffd", 0)
