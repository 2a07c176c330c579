import platform

from ortgrad.targets.cpu import nchwc


def test_block_size():
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    assert nchwc.block_size() in ((8, 16) if on_x86 else (0, 8, 16))


def test_without_the_kernels(monkeypatch):
    monkeypatch.setattr(nchwc, "DOMAIN", "absent")
    assert nchwc.block_size.__wrapped__() == 0
