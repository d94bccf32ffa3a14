"""What a project registers by side effect goes into its bundle. Nothing is compiled."""

import logging
import sys
from contextlib import contextmanager
from textwrap import dedent

import pytest
import torch
from torch._subclasses import FakeTensorMode

from terrazzo.bundle.builder.project import imported_draft, opened_project, python_files
from terrazzo.bundle.builder.recipe import read_recipe

HEAD = "import functools\nimport torch\nimport terrazzo as tz\n__all__ = ['run']\n"


@pytest.fixture
def shipped(tmp_path):
    @contextmanager
    def ship(source, **others):
        files = {"registers": HEAD + dedent(source), **others}
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(dedent(text))
        (tmp_path / "build.toml").write_text('[bundle]\nname = "registers"\nsource = "registers.py"')
        with opened_project(read_recipe(tmp_path)) as project:
            package = python_files(project)
        with imported_draft(package, tmp_path / "draft") as bundle:
            yield bundle

    return ship


OPERATOR = """
@torch.library.custom_op("registers::head", mutates_args=())
def head(x: torch.Tensor) -> torch.Tensor:
    return 3 * x[:2]

def backward(context, gradient):
    return torch.cat([3 * gradient, gradient[:1] * 0])
"""
FAKE = "def _(x):\n    return x.new_empty(2)\n"


@pytest.mark.parametrize(
    ("call", "fake", "gradient"),
    [
        ("head", f"@head.register_fake\n{FAKE}", "head.register_autograd(backward)"),
        (
            "head",
            f"@torch.library.register_fake('registers::head')\n{FAKE}",
            "torch.library.register_autograd('registers::head', backward)",
        ),
        (
            "torch.ops.registers.head",
            f"from torch.library import register_fake as f\nNS = 'registers'\n@f(NS + '::head')\n{FAKE}",
            "torch.library.register_autograd(head, backward)",
        ),
        (
            "getattr(torch.ops.registers, 'he' + 'ad')",
            f"{FAKE}kept = head.register_fake(_)",
            "def late():\n    head.register_autograd(backward)\nlate()",
        ),
        ("head", "import elsewhere", "head.register_autograd(backward)"),
    ],
    ids=["methods", "by name", "through torch.ops", "by calls", "in another file"],
)
def test_an_operator_keeps_its_fake_and_its_gradient(shipped, call, fake, gradient):
    source = f"{OPERATOR}\n{fake}\n{gradient}\ndef run(x):\n    return {call}(x)\n"
    with shipped(source, elsewhere=f"import registers\n@registers.head.register_fake\n{FAKE}") as bundle:
        with FakeTensorMode():
            assert bundle.run(torch.empty(3)).shape == (2,)
        x = torch.tensor([1.0, -2.0, 5.0], requires_grad=True)
        bundle.run(x).sum().backward()
        assert x.grad.tolist() == [3, 3, 0]
        # The project's own registration would give the same results.
        assert "terrazzo_draft" in torch._library.custom_ops.OPDEFS["registers::head"]._abstract_fn.__module__


REGISTRIES = {
    "singledispatch": """
        @functools.singledispatch
        def pick(x): return 0
        @pick.register(int)
        def _(x): return 7
        @pick.register(str)
        def _(x): return 0
        def run(): return pick(1)
        """,
    "a decorator that fills a table": """
        TABLE = {}
        def named(name):
            def keep(function):
                TABLE[name] = function
            return keep
        @named("seven")
        def unnamed(): return 7
        def run(): return TABLE["seven"]()
        """,
    "a helper that is given the table": """
        TABLE = []
        def put(table, value): table.append(value)
        for each in (3, 4):
            put(TABLE, each)
        def run(): return sum(TABLE)
        """,
    "a global statement": """
        SIZE = 0
        def configure():
            global SIZE
            SIZE = 7
        configure()
        def run(): return SIZE
        """,
    "setattr": """
        class Settings: size = 0
        setattr(Settings, "size", 7)
        def run(): return Settings.size
        """,
    "subclasses": """
        class Base:
            known = []
            def __init_subclass__(cls): cls.known.append(cls)
        class Seven(Base): size = 7
        def run(): return Base.known[0].size
        """,
    "a pytree node": """
        from torch.utils import _pytree
        class Pair: pass
        _pytree.register_pytree_node(Pair, lambda pair: ([3, 4], None), lambda *parts: Pair())
        def run(): return sum(_pytree.tree_leaves(Pair()))
        """,
    "an import that later statements need": """
        TABLE = {}
        import plugin
        SIZE = TABLE["size"]
        def run(): return SIZE
        """,
    "a traced function": """
        TABLE = []
        def listed(function):
            TABLE.append(function)
            return function
        @listed
        @tz.function
        def seventh(x): return x / 7
        def run(): return len(TABLE[0].__name__)
        """,
}


@pytest.mark.parametrize("source", REGISTRIES.values(), ids=REGISTRIES)
def test_other_registries_keep_their_entries(shipped, source):
    with shipped(source, plugin="from registers import TABLE\nTABLE['size'] = 7") as bundle:
        assert bundle.run() == 7


def test_demonstrations_and_unused_operators_stay_out(shipped, capsys, caplog):
    source = """
        import numpy
        CALLS = []
        @tz.kernel
        def unused(out: tz.Tensor): out[0] = 1
        def warm_up():
            CALLS.append(1)
            if len(CALLS) > 1:
                unused[1](torch.zeros(1))
        warm_up()
        print("loaded", CALLS)
        @torch.library.custom_op("registers::unused", mutates_args=())
        def other(x: torch.Tensor) -> torch.Tensor: return torch.tensor(numpy.ones(1))
        def run(): return CALLS
        """
    with shipped(source) as bundle:
        assert bundle.run() == []
    assert "".join(capsys.readouterr()).count("loaded") == 1 and not caplog.records


def test_a_registration_that_cannot_be_shipped_is_named(shipped, caplog):
    source = """
        import numpy
        @functools.singledispatch
        def run(x): return 7
        @run.register(numpy.ndarray)
        def _(x): return 0
        """
    with caplog.at_level(logging.WARNING, "terrazzo"), shipped(source) as bundle:
        assert bundle.run(1) == 7
    assert "left out of the bundle: cannot ship registers.<line 10> -> registers.numpy" in caplog.text


def test_an_operator_from_define_is_refused_with_the_remedy(shipped):
    source = """
        library = torch.library.Library("registers_once", "FRAGMENT")
        library.define("same(Tensor x) -> Tensor")
        def run(x): return torch.ops.registers_once.same(x)
        """
    with (
        pytest.raises(ValueError, match=r"make the operator with torch\.library\.custom_op"),
        shipped(source),
    ):
        pass


def test_functions_of_one_name_are_refused_as_constants(shipped):
    helper = "import terrazzo as tz\n@tz.function\ndef act(x):\n    return {} * x\n"
    source = """
    import doubling, tripling
    @tz.kernel
    def apply(x: tz.Tensor, act: tz.Const):
        x[0] = act(x[0])
    def run(x, triple):
        apply[1](x, tripling.act if triple else doubling.act)
    """
    with (
        shipped(source, doubling=helper.format(2), tripling=helper.format(3)) as bundle,
        pytest.raises(ValueError, match="doubling and tripling both define act"),
    ):
        bundle.run(torch.ones(1), True)


def test_a_bundle_tells_a_users_operator_from_terrazzos(shipped):
    source = """
    from terrazzo.ops import rms_norm
    @tz.operator
    def run(x: tz.Operand) -> tz.Operand:
        return rms_norm(x.check(tz.cdiv(3, 2), "N"), eps=float(tz.float32.bits))
    """
    with shipped(source) as bundle:
        declared = bundle.run.__globals__["_tz_run"].__self__
        others = sys.modules[type(declared).__module__].declarations.values()
        assert {each.body.__name__ for each in others if not each.is_builtin} == {"run"}
        assert declared._current_guards()
