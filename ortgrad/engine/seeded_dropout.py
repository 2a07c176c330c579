"""Rewriting dropout to take a seed, for targets whose kernels generate the masks themselves."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from ortgrad.capture.piece import Piece
from ortgrad.capture.symbolic import Call
from ortgrad.capture.translations.random import mask_bits, mask_key
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, source, tensor
from ortgrad.ops.dropout import random_bits


def with_seeds(piece: Piece) -> Piece:
    """A copy of the piece that takes a key in place of each dropout mask's random integers."""
    if not any(draw.func is mask_bits for draw in piece.draws):
        return piece
    graph = walk.extract(piece.graph, piece.graph.inputs, piece.graph.outputs)
    op, draws = Builder(graph), list(piece.draws)
    for i, draw in enumerate(piece.draws):
        if draw.func is mask_bits:
            position = len(piece.tensors) + i
            bits, draws[i] = graph.inputs[position], Call(mask_key, draw.args, draw.kwargs)
            key = tensor(walk.fresh_name("key"), ir.DataType.INT32, [ir.SymbolicDim(None)])
            op.source = next(map(source, bits.consumers()), None)
            drawn = random_bits(op, key, op.shape(bits), to=dtype(bits))
            drawn.shape = bits.shape
            bits.replace_all_uses_with(drawn)
            graph.inputs[position] = key
    graph.sort()
    return dataclasses.replace(piece, graph=graph, draws=draws)
