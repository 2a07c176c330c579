"""Object code in memory and on disk."""

import os
import stat
import uuid

import pytest
import torch

from ortgrad.kernels.codegen import compiler
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime.bridge import bridge
from tests.kernels.graphs import Case, Input, Setting, generated


class Cache:
    """Each run behaves like a new process, which has loaded no code yet."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.built = folder, []
        self._build, self._linker, self._patch = compiler.object_code, compiler._linker, monkeypatch
        bridge()
        monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(folder))
        monkeypatch.setattr(compiler, "object_code", self._counted)

    def _counted(self, source, processor):
        self.built.append(processor)
        return self._build(source, processor)

    def forget(self):
        linker = self._linker.__wrapped__()
        self._patch.setattr(compiler, "_linker", lambda: linker)
        self._patch.setattr(compiler, "_loaded", {})

    def add(self, number, processor=None):
        self.forget()
        case = Case(lambda op, x: op.Add(x, number), [Input(20)])
        session = generated(case, Setting(processor or host_variants()[0])).open()
        assert session.run([torch.ones(20)])[0].tolist() == [1 + number] * 20

    def entries(self):
        return set(self.folder.iterdir())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return Cache(tmp_path / "cache", monkeypatch)


def test_equal_kernels_compile_once(cache):
    number = uuid.uuid4().int % 10**6

    def build(op, *given):
        return [op.Tanh(op.Mul(x, number)) for x in given]

    for _ in range(2):
        compiled = generated(Case(build, [Input(20)] * 3), Setting(host_variants()[0]))
        compiled.open()
        assert (len(compiled.kinds), len(compiled.lowered.code), len(cache.built)) == (3, 1, 1)


def test_an_entry_is_private_and_serves_the_next_process(cache):
    before = os.umask(0)
    try:
        cache.add(2)
    finally:
        os.umask(before)
    cache.add(2)
    (entry,) = cache.entries()
    assert (len(cache.built), stat.S_IMODE(entry.stat().st_mode)) == (1, 0o600)


def test_each_processor_has_its_own_entry(cache):
    host = host_variants()[-1]
    processors = [host, host._replace(name="generic"), *host_variants()[:-1]]
    for processor in processors * 2:
        cache.add(2, processor)
    assert cache.built == processors
    assert len(cache.entries()) == len(processors)


def flip_a_bit(entry, other, monkeypatch):
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)


def give_away(entry, other, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)


HARM = {
    "damaged": flip_a_bit,
    "cut short": lambda entry, *_: entry.write_bytes(entry.read_bytes()[:200]),
    "empty": lambda entry, *_: entry.write_bytes(b""),
    "renamed": lambda entry, other, _: other.replace(entry),
    "group-writable": lambda entry, *_: entry.chmod(0o620),
    "world-writable": lambda entry, *_: entry.chmod(0o602),
    "another's": give_away,
}


@pytest.mark.parametrize("harm", HARM)
def test_an_untrusted_entry_is_rebuilt_and_never_run(cache, harm):
    cache.add(2)
    (entry,) = cache.entries()
    cache.add(3)
    (other,) = cache.entries() - {entry}
    with pytest.MonkeyPatch.context() as monkeypatch:
        HARM[harm](entry, other, monkeypatch)
        cache.add(2)
    assert len(cache.built) == 3
    cache.add(2)
    assert len(cache.built) == 3


def test_a_folder_that_cannot_be_made_costs_only_a_rebuild(cache):
    cache.folder.write_text("a file")
    cache.add(2)
    cache.add(2)
    assert len(cache.built) == 2
