"""Tests of tables of params, as people and spreadsheets save them."""

import pytest

from covey.model import limits
from covey.model.commands import pack_params
from covey.model.errors import InputError


@pytest.mark.parametrize(
    "table",
    [
        "name,größe\na b,1.10\né,007",
        "\ufeffname,größe\r\na b,1.10\r\né,007\r\n",
        "name,größe\ra b,1.10\ré,007\r",
        "name;größe\na b;1.10\né;007\n",
        "name\tgröße\na b\t1.10\né\t007\n",
        "Runs, June\n# by: a, b, c, d\n\nname;größe;x\na b;1.10;\né;007;\n",
        "name | größe\na b | 1.10\né | 007\n",
        "sep=;\nname;größe;x,y\na b;1.10;1,5\né;007;2,5\n",
        "name;größe;x,y\na b;1.10;1\né;007;2\n",
        "\n,,\nname,größe,,\n\na b,1.10,,\n  \n,,,\né,007\n",
        ' NAME ,\tGRÖSSE\n "a b" ,\t1.10 \né\xa0,\t"007"\n',
        ",gro\u0308ße,name\n0,1.10,a b\n1,007,é\n",
        '"name","größe","a;b"\n"a b","1.10",""\n"é","007","x\ny"\n',
    ],
)
def test_tables_as_people_save_them(read, table):
    assert read.words(read.line(["p", "{name}", "{größe}"], table=table)) == [
        ["p", "a b", "1.10"],
        ["p", "é", "007"],
    ]


def test_quotes_keep_what_is_in_them(read):
    tasks = read.line(["p", "{a}", "{b}"], table='a, b\n" x , y ", 5" pipe \n"1\n 2","say ""hi"" "\n')
    assert read.words(tasks) == [["p", " x , y ", '5" pipe'], ["p", "1\n 2", 'say "hi" ']]


def test_values_that_only_resemble_totals_or_units_are_tasks(read):
    tasks = read.line("p {a}", table='a,b\n-,"(1,2)"\nmax,"(3,4)"\nmean,3\nsum,4\n')
    assert read.words(tasks) == [["p", name] for name in ("-", "max", "mean", "sum")]


def test_names_that_differ_only_in_case(read):
    assert read.words(read.line("p {t} {T} {T (K)}", table="T,t,t  (k)\n1,2,3\n")) == [["p", "2", "1", "3"]]


def test_only_used_columns_travel_in_bounded_batches(read):
    tasks = read.line("p {b}", table="a,b\n" + "1,2\n" * 20_001)
    assert [each.count for each in tasks] == [10_000, 10_000, 1]
    assert tasks[2].args == [pack_params([b"2"])]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "1: the table is empty"),
        ("a,b\n", "1: there is only a header"),
        ("a,b\n1,2\n\n3\n", "4: this row has 1 cell, but the header on line 1 has 2"),
        ('a,b\n"1\n2",3\n1,5,2\n', "4: this row has 3 cells"),
        ("a\n1,5\n", "2: this row has 2 cells"),
        ('a,b\n1,2\n"3,4\n5,6\n', "3: the quotes of a cell"),
        ("a;b,c\n1;2,3\n", "1: the cells could be separated by commas or by semicolons"),
        ("key,value\na,1\nb,2\n", "1: unknown placeholder {a}"),
        ("Title\n\na,b\n1\n", "4: this row has 1 cell, but the header on line 3"),
        ("a,a\n1,2\n", "1: {a} could mean"),
        ("a,b\n1,2\na,b\n", "3: this row repeats the header"),
        ("a,b\nx,1.10\ny,300\nTotal:,301.1\n", "4: this row holds the totals"),
        ("a,b\n,[K]\nx,1.10\n", "2: this row holds units"),
        ("a\n" + "x" * 200_000, "2: a cell is longer"),
        ("a\n1\né\n".encode("latin-1"), "3: this is not UTF-8"),
        ("a\n1\n".encode("utf-16"), "1: this is not UTF-8"),
        ("a\n1\n".encode("utf-16-le"), "1: this is not UTF-8"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_bad_tables(read, table, message):
    with pytest.raises(InputError) as error:
        read.line("p {a}", table=table)
    assert str(error.value).startswith(f"t.csv:{message}")


@pytest.mark.parametrize(("limit", "message"), [("LISTED_TASKS", "more than 2 tasks"), ("FILE_BYTES", "larger")])
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=message):
        read.line("p {a}", table="a\n1\n2\n3\n")
    with pytest.raises(InputError, match=message):
        read.file("a\nb\nc\n")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("s1,clay\n#s2,sand\n", 't.csv:3: this row starts with "#"'),
        ("string,categorical\ns1,clay\n", "t.csv:2: this row holds the types"),
        ("---,:---:\ns1,clay\n", "t.csv:2: this row only underlines"),
    ],
)
def test_a_row_that_is_no_task_is_refused(read, rows, cause):
    with pytest.raises(InputError, match=cause):
        read.line(["echo", "{id}"], table=f"id,soil\n{rows}")


@pytest.mark.parametrize(
    ("rows", "ids"),
    [
        ("#q2:types,categorical\ns1,clay\n", ["s1"]),
        ("#f00,red\n#0f0,green\n", ["#f00", "#0f0"]),
        ('"#1",clay\ns2,sand\n', ["#1", "s2"]),
        ("int,float\nfloat,double\n", ["int", "float"]),
    ],
)
def test_a_row_that_only_looks_like_a_comment_or_types_is_a_task(read, rows, ids):
    assert read.words(read.line(["echo", "{id}"], table=f"id,soil\n{rows}")) == [["echo", id] for id in ids]
