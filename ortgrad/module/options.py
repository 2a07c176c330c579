"""Saved wrappers look for their options' classes here."""

from ortgrad.engine.options import DebugOptions, LogLevel, Options

__all__ = ["DebugOptions", "LogLevel", "Options"]
