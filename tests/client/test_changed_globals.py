"""Whatever a function takes along reaches its task as it was at `submit`, however it was changed and however large."""

from support import run_script

CHANGES = """
    import abc, covey, enum, functools, numpy, types

    class Counted:
        def __init__(self, function):
            self.function, self.extra = function, 0
        def __get__(self, instance, owner):
            return self
        def __call__(self):
            return self.function() + self.extra

    class Colour(enum.Enum):
        RED = [0]
        def __init__(self, value):
            self.shade = 0

    class Table:
        small, large, _odd_, __dunder__ = [0], numpy.zeros(100_000), [0], [0]
        def __len__(self):
            return 0

    class Shape(abc.ABC):
        pass

    def zero():
        return 0

    def defaults(a=0, *, b=0):
        return a + b

    def marked():
        return getattr(marked, "mark", 0)

    def handler():
        return 0

    def replaced():
        return 0

    def looked_up():
        return hidden[0]

    small, large, hidden, handlers, counted = [0], numpy.zeros(100_000), [0], {"h": handler}, Counted(zero)
    settings = types.ModuleType("settings")
    settings.level, settings.levels = 0, [0]

    CASES = {
        "small[0]": "small[0] += 1",
        "large[-1]": "large[-1] += 1",
        "Table.small[0]": "Table.small[0] += 1",
        "Table.large[-1]": "Table.large[-1] += 1",
        "Table._odd_[0]": "Table._odd_[0] += 1",
        "Table.__dunder__[0]": "Table.__dunder__[0] += 1",
        "getattr(Table, 'new', 0)": "Table.new = 1",
        "len(Table())": "Table.__len__ = lambda self: 1",
        "counted()": "counted.extra += 1",
        "Colour.RED.shade": "Colour.RED.shade += 1",
        "defaults() + 0": "defaults.__defaults__ = (1,)",
        "defaults() - 1": "defaults.__kwdefaults__['b'] += 1",
        "issubclass(int, Shape)": "Shape.register(int)",
        "marked()": "marked.mark = 1",
        "replaced()": "replaced.__code__ = (lambda: 1).__code__",
        "handlers['h']()": "def handler(): return 1\\nhandlers['h'] = handler",
        "globals()['looked' + '_up']()": "hidden[0] += 1",
        "settings.level": "settings.level += 1",
        "settings.levels[0]": "settings.levels[0] += 1",
    }
"""


def test_no_change_is_missed_in_a_function_or_in_an_argument(workdir):
    script = """
    ways = {
        "function": lambda ens, read: ens.submit(read),
        "argument": lambda ens, read: ens.submit(functools.reduce, lambda _, f: f(), [read], 0),
        "thread": lambda ens, read: ens.options(executor="thread").submit(read),
    }
    with covey.Ensemble(1) as ens:
        for expression, change in CASES.items():
            exec(f"def read(): return {expression}")
            before = {way: submit(ens, read) for way, submit in ways.items()}
            for future in before.values():
                future.result()
            exec(change)
            for way, submit in ways.items():
                seen = before[way].result(), submit(ens, read).result()
                assert seen == (0, 1), (expression, way, seen)
    print(len(CASES))
    """
    assert run_script(CHANGES + script) == "19\n"


def test_what_an_initializer_only_reads_follows_the_submitter(workdir):
    printed = run_script("""
        import covey, numpy
        options, weights, filled, aliased = {"scale": 1}, numpy.ones(100_000), {}, []

        class Model:
            sizes = [1]

        def prepare():
            global alias
            filled["by"] = options["scale"] * weights[-1] * Model.sizes[0]
            alias = aliased

        def look():
            return options["scale"], weights[-1], Model.sizes[0], filled["by"], alias is aliased

        with covey.Ensemble(1, initializer=prepare) as ens:
            print(*ens.submit(look).result())
            options["scale"] = weights[-1] = Model.sizes[0] = 2
            print(*ens.submit(look).result())
    """)
    assert printed == "1 1.0 1 1.0 True\n2 2.0 2 1.0 True\n"


def test_each_call_of_an_actor_brings_its_globals_and_the_actor_keeps_its_own(workdir):
    printed = run_script("""
        import covey
        seen, scale = [], [1]

        class Item:
            def count(self):
                return len(seen)

        class Keeper:
            def apply(self, function, item):
                seen.append(item)
                return function(), item.count()

        def read():
            return scale[0]

        with covey.Ensemble(1) as ens:
            keeper = ens.actor(Keeper)
            for scale[0] in (1, 2, 1):
                print(*keeper.apply(read, Item()).result())
    """)
    assert printed == "1 1\n2 2\n1 3\n"


def test_a_shared_value_has_its_class_as_it_was_at_put_whatever_ran_before(workdir):
    printed = run_script("""
        import covey
        scale = 1

        class Model:
            factor = 1
            def apply(self):
                return self.factor * scale

        def use(model):
            return model.apply()

        with covey.Ensemble(1) as ens:
            old = ens.put(Model())
            scale, Model.factor = 2, 5
            for function in (use, lambda model: model.apply()):
                print(*[ens.submit(function, model).result() for model in (old, Model(), old)])
    """)
    assert printed == "1 10 1\n" * 2
