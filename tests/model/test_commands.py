import pytest

from covey.model.commands import (
    SHELL,
    argv_of,
    file_ops_of,
    name_of,
    pack_params,
    pack_params_and_file_ops,
    params_of,
)
from covey.model.file_ops import FileContext, InputFile, RemoveFile
from covey.model.task_spec import Block, Command, CommandWithFiles, Function, Template
from covey.model.value_refs import CommandValue, pack_value


def test_a_part_of_an_array_keeps_its_indices():
    command = Command(((b"sim",), (b"--seed=", 0)))
    block = Block(Template(command), 1, 100, index=(10, 5)).part(3, 50)
    assert argv_of(command, params_of(block, 1)) == [b"sim", b"--seed=25"]


@pytest.mark.parametrize(
    ("template", "values", "name"),
    [
        (Template(Function(b"", "solve")), [], "solve"),
        (Template(Function(b"", "solve"), name="mine"), [], "mine"),
        (Template(), [b"ls", b"a b", b"\xff"], "ls 'a b' '\ufffd'"),
        (Template(), [SHELL, b"-c", b"a | b"], "a | b"),
        (Template(name="mine"), [b"ls"], "mine"),
        (Template(Command(label=(b"step[x=", 0, b"]")), name="mine"), [b"7"], "step[x=7]"),
    ],
)
def test_names(template, values, name):
    assert name_of(Block(template, 1, 1, [pack_params(values)]), 0) == name


def test_file_operations_are_no_params():
    file_ops = [RemoveFile(InputFile(b"old"))]
    work = CommandWithFiles(((0,),), file_context=FileContext(b"", 0, ()))
    block = Block(Template(work), 1, 1, [pack_params_and_file_ops([b"sim"], file_ops)])
    assert params_of(block, 0) == [b"sim"]
    assert file_ops_of(block, 0) == file_ops


def test_a_reused_command_has_a_name_though_its_argument_is_its_result():
    template = Template(Command(label=(b"sim",)), collect=True, reused=True)
    assert name_of(Block(template, 1, 1, [pack_value(CommandValue(0, 0, "", (b"", b"")))]), 0) == "sim"
