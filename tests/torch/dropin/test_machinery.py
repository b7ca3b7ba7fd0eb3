"""Fingerprints, patches and guards, on a small module that stands for one of torch's."""

import importlib
import inspect
import itertools
import pickle
import sys
from importlib.machinery import SourceFileLoader

import pytest

from fastfx.torch.dropin.catalog import all_parts
from fastfx.torch.dropin.imports import ImportWatcher
from fastfx.torch.upstream import recognition
from fastfx.torch.upstream.originals import Guard, original
from fastfx.torch.upstream.outline import ABSENT, digest, outline
from fastfx.torch.upstream.patch import Patch

SOURCE = '''\
import contextlib

LIMITS = [
    1,  # not "2"
]


def split(a, b=2, /, c=3, *rest, d=4, **more):
    """Split things.

def not_a_function(): pass
    """
    text = """
class NotAClass: # kept
"""
    return a, b, c, rest, d, more, text


class Base:
    def inherited(self):
        return "inherited"


class Thing(Base):
    @property
    def size(self):
        "The size."
        return 1

    @size.setter
    def size(self, value):
        self.given = value

    @contextlib.contextmanager
    def opened(
        self,
    ):
        yield

    @classmethod
    def make(cls):
        return cls()
'''
NUMBERS = itertools.count()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The module above, under a new name, with its fingerprints known as release 1.0."""
    name = f"library{next(NUMBERS)}"
    path = tmp_path / f"{name}.py"
    path.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    known = {(f"{name}:{key}", each.digest): {(1, 0)} for key, each in outline(path).items()}
    monkeypatch.setattr(recognition, "known_fingerprints", lambda: known)
    yield importlib.import_module(name)
    del sys.modules[name]


def digests(tmp_path, source):
    path = tmp_path / "sample.py"
    path.write_bytes(source.encode())
    return {name: definition.digest for name, definition in outline(path).items()}


def test_the_outline_finds_definitions_and_nothing_inside_strings(tmp_path):
    assert list(digests(tmp_path, SOURCE)) == [
        *("LIMITS", "split", "Base", "Base.inherited"),
        *("Thing", "Thing.size", "Thing.opened", "Thing.make"),
    ]
    assert digest({}, "split") == ABSENT


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Split things.", "Other words,\n\n    on more lines.", set()),
        ('# not "2"', "", set()),
        ("\n", "\r\n", set()),
        ("    1,", "    2,", {"LIMITS"}),
        ("# kept", "", {"split"}),
        ("d=4", "d=5", {"split"}),
        ("self.given", "self.taken", {"Thing", "Thing.size"}),
        ("@classmethod", "@staticmethod", {"Thing", "Thing.make"}),
        ("yield", "yield 1", {"Thing", "Thing.opened"}),
    ],
)
def test_only_code_changes_a_fingerprint(tmp_path, old, new, changed):
    before, after = digests(tmp_path, SOURCE), digests(tmp_path, SOURCE.replace(old, new))
    assert {name for name in before if before[name] != after[name]} == changed


def test_the_fingerprints_cover_every_part_in_every_release():
    releases = {}
    for (name, _), found in recognition.known_fingerprints().items():
        releases.setdefault(name, []).extend(found)
    assert releases.keys() == {name for part in all_parts() for name in part.names}
    of_torch = [found for name, found in releases.items() if name.startswith("torch")]
    (covered,) = {tuple(sorted(found)) for found in of_torch}
    assert {release[:2] for release in covered} == {(2, 13), (2, 14), (2, 15), (2, 16)}


@pytest.mark.parametrize("victim", ["size", "opened", "make"])
def test_a_class_is_recognised_until_a_method_is_patched(library, victim):
    names = [f"{library.__name__}:Thing"]
    assert recognition.recognise(names) == recognition.variant(names[0]) == (1, 0)
    setattr(library.Thing, victim, library.Base.inherited)
    with pytest.raises(recognition.Unsupported, match=f"Thing.{victim} has been patched"):
        recognition.recognise(names)


def test_a_mixture_of_releases_is_not_recognised(library):
    for (name, _), releases in recognition.known_fingerprints().items():
        if name.endswith("split"):
            releases.clear()
            releases.add((2, 0))
    with pytest.raises(recognition.Unsupported, match="no known library"):
        recognition.recognise([f"{library.__name__}:Thing", f"{library.__name__}:split"])


def test_a_module_without_source_is_not_recognised(library, tmp_path):
    (tmp_path / f"{library.__name__}.py").unlink()
    with pytest.raises(recognition.Unsupported, match="cannot be read"):
        recognition.recognise([f"{library.__name__}:split"])


def test_a_redirected_function_keeps_its_identity_and_looks(library):
    split, record = library.split, original(f"{library.__name__}:split")
    looks = inspect.signature(split), inspect.getsource(split), split.__doc__
    stock = split(1, d=0)
    patch = Patch(())
    patch.function(split, lambda *args, **kwargs: (args, kwargs))
    assert split(1) == ((1, 2, 3), {"d": 4})
    assert split(1, 0, 0, 9, e=5) == ((1, 0, 0, 9), {"d": 4, "e": 5})
    assert (inspect.signature(split), inspect.getsource(split), split.__doc__) == looks
    assert pickle.loads(pickle.dumps(split)) is split
    assert record(1, d=0) == stock and record.handovers == 1
    patch.undo()
    assert split(1, d=0) == record(1, d=0) == stock


def test_class_edits_are_undone_exactly(library):
    thing, before, order = library.Thing, dict(vars(library.Thing)), []
    recognition.recognise([f"{library.__name__}:Thing"])
    patch = Patch(())
    patch.on_undo(lambda: order.append(hasattr(thing, "new")))
    patch.attribute(thing, "new", 1)
    patch.method(thing, "inherited", lambda self: "ours")
    patch.method(thing, "make", lambda cls: cls)
    patch.property(thing, "size", getter=lambda self: 2)
    patch.on_undo(lambda: order.append(hasattr(thing, "new")))
    assert (thing().inherited(), thing.make(), thing().size) == ("ours", thing, 2)
    assert thing.size.__doc__ == "The size." and thing.size.fset is before["size"].fset
    patch.undo()
    assert dict(vars(thing)) == before and order == [True, False]


def test_a_guard_notices_every_kind_of_override(library):
    names = [f"{library.__name__}:Base.inherited", f"{library.__name__}:split"]
    recognition.recognise(names)
    guard, thing = Guard(*names), library.Thing()
    assert guard.holds(thing) and not guard.holds(object())
    for owner, name in [
        (thing, "inherited"),
        (library.Thing, "inherited"),
        (library.Base, "inherited"),
        (library, "split"),
    ]:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(owner, name, print)
            assert not guard.holds(thing)
        vars(thing).clear()
        assert guard.holds(thing)
    patch = Patch(())
    patch.method(library.Base, "inherited", lambda self: "ours")
    assert guard.holds(thing)


@pytest.mark.parametrize("name", ["Base.inheritted", "Bass.inherited", "spilt"])
def test_a_guard_refuses_a_misspelt_name(library, name):
    with pytest.raises(ValueError, match=name):
        Guard(f"{library.__name__}:{name}")


def test_a_closure_can_be_redirected():
    step = 1

    def advance(x):
        return x + step

    patch = Patch(())
    patch.function(advance, lambda x: -x)
    record = original(f"{__name__}:{advance.__qualname__}")
    assert (advance(2), record.because("a reason")(2)) == (-2, 3)
    assert record.reasons == {"a reason": 1}
    patch.undo()
    assert advance(2) == 3


def test_the_watcher_waits_for_the_outermost_import_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "watched").mkdir()
    (tmp_path / "watched/__init__.py").write_text("from . import inner\nfinished = True")
    (tmp_path / "watched/inner.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    watcher = ImportWatcher(["watched.inner"], lambda: seen.append(sys.modules["watched"].finished))
    watcher.start()
    try:
        assert not watcher.is_imported("watched.inner")
        inner = importlib.import_module("watched").inner
        assert seen == [True] and watcher.is_imported("watched.inner")
        assert type(inner.__loader__) is type(inner.__spec__.loader) is SourceFileLoader
    finally:
        watcher.stop()
        del sys.modules["watched"], sys.modules["watched.inner"]
