"""The path under which older pickled wrappers name the classes of their options."""

from ortgrad.engine.options import DebugOptions, LogLevel, Options

__all__ = ["DebugOptions", "LogLevel", "Options"]
