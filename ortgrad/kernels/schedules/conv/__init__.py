"""Convolutions and pools on channels-last images."""
