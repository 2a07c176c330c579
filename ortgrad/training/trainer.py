"""`Trainer`."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortgrad.errors import OrtgradError
from ortgrad.export import layout
from ortgrad.export.accumulation import add_accumulation, gradients_of
from ortgrad.export.layout import ACCUMULATE, ACCUMULATED, GRADIENT_SUM, NEXT, OPTIMIZER, State
from ortgrad.export.onnx_files import StrPath, files_of, write_model
from ortgrad.export.state import load_state
from ortgrad.export.state_files import read_state, write_state
from ortgrad.files import drafts, refuse_overwriting
from ortgrad.names import Names, listed, quoted, unknown
from ortgrad.training.backends import backend_for
from ortgrad.training.batches import BatchForm, Input
from ortgrad.training.programs import Program, read_graph

Batch = Mapping[str, Any]
_SEED, _RUNS = "ortgrad.seed", "ortgrad.runs"  # In a checkpoint's metadata.
_RATE = re.compile(rf"{re.escape(layout.RATE)}(\.\d+)?")
_AT_ONCE, _NEVER = (np.array(count, np.int64) for count in (1, 2**31 - 1))


class Trainer:
    """Trains the folder that `export_training` wrote, with no PyTorch.

    The state stays on the device between steps. A batch maps the names of the model's inputs to
    arrays. A call that fails or is interrupted leaves the state whole.

    Args:
        directory: the folder. Training starts from its `state.safetensors`.
        device: "cpu", "webgpu", "cuda", or with a number, "cuda:1".
        kernels: "generated" uses kernels that are compiled for the model, on a CPU where they can
            run. "standard" uses only ONNX Runtime's own.
        seed: settles the model's random draws, such as dropout's.
    """

    def __init__(
        self, directory: StrPath, device: str = "cpu", *, kernels: str = "generated", seed: int = 0
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OrtgradError(f"`seed` must be a whole number from 0 up, not {seed!r}.")
        self._folder, self._seed, self._runs = Path(directory).absolute(), int(seed), 0
        if not (self._folder / layout.TRAIN).exists():
            raise OrtgradError(
                f"{directory} is not a training folder: it has no {layout.TRAIN}. "
                "`ortgrad train-graph` and `export_training` write one."
            )
        self._backend = backend_for(device, kernels)
        model = read_graph(self._folder / layout.TRAIN)
        self._sources = [*files_of(model), self._folder / layout.EVAL]
        state, _ = read_state(self._folder / layout.STATE_FILE)
        given = [x for x in model.graph.inputs if not x.is_initializer()]
        changing = {str(y.name).removesuffix(NEXT) for y in model.graph.outputs[1:]}
        held = {*state, *changing, *(x.name for x in given if layout.role(x) == layout.STATE_ROLE)}
        self._form = BatchForm(x for x in given if x.name not in held)
        self._places = {str(x.name): Input.of(x) for x in given if x.name in held}
        state = self._fitted(state, set(self._places), self._folder / layout.STATE_FILE)
        # What a checkpoint holds.
        self._saved = {name for name in state if name in changing or name.startswith(OPTIMIZER)}
        self._accumulates = ACCUMULATE in state  # Whether the folder itself does.
        # Whether the graph itself skips a batch that is not finite. Early files do not.
        self._guarded = bool(gradients_of(model.graph))
        self._train = Program(model, self._folder / layout.TRAIN, self._backend)
        self._state = self._put(state)

    @property
    def inputs(self) -> list[str]:
        """The names of a batch's arrays."""
        return list(self._form.inputs)

    @property
    def steps(self) -> int:
        """How many times the optimizer has updated the weights."""
        return int(self._get(layout.STEP))

    @property
    def batches_per_step(self) -> int:
        """How many batches `step` waits for: the `accumulate` of the export, or 1."""
        return int(self._get(ACCUMULATE)) if ACCUMULATE in self._state else 1

    @property
    def lr(self) -> Any:
        """The learning rate, which can be set. With several groups, an array with one for each."""
        rates = [float(self._get(name)) for name in self._rates()]
        return rates[0] if len(rates) == 1 else np.array(rates)

    @lr.setter
    def lr(self, given: Any) -> None:
        names, rates = self._rates(), np.asarray(given)
        fits = rates.dtype.kind in "iuf" and rates.shape in ((), (len(names),))
        if not (fits and np.all((rates >= 0) & np.isfinite(rates))):
            several = f", or {len(names)} of them" * (len(names) > 1)
            raise OrtgradError(f"`lr` must be a number from 0 up{several}, not {given!r}.")
        pairs = zip(names, np.broadcast_to(rates, len(names)), strict=True)
        self._state |= self._put({n: np.array(x, self._places[n].kind) for n, x in pairs})

    def step(self, batch: Batch, *, wait: bool = True) -> float:
        """Train on the batch, and return its loss before the update.

        The update is by the mean gradient of this batch and of those that `accumulate` has taken.
        In a folder that was exported with `accumulate=N`, it waits until there are N, unless
        `wait` is false.
        A batch whose loss or gradients are not finite is skipped, with a warning.
        """
        return self._advance(self._form.arrays(batch), {} if wait else {ACCUMULATE: _AT_ONCE})

    def accumulate(self, batch: Batch) -> float:
        """Add the batch's gradients to those of the next `step`, and return its loss."""
        arrays = self._form.arrays(batch)
        self._start_accumulating()
        return self._advance(arrays, {ACCUMULATE: _NEVER})

    def evaluate(self, batch: Batch, outputs: Names = None) -> dict[str, np.ndarray]:
        """`loss` and the model's other outputs in evaluation mode, or only those in `outputs`."""
        program, form = self._evaluation
        names = program.outputs if outputs is None else listed(outputs)
        for name in (name for name in names if name not in program.outputs):
            raise unknown("outputs", name, program.outputs, "output")
        found = program(self._state | self._put(form.arrays(batch)), names, [self._seed])
        return {name: np.array(self._backend.get(y)) for name, y in found.items()}

    def save(
        self, path: StrPath, *, frozen: bool = False, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a checkpoint as safetensors, whole or not at all.

        It holds only what training changes. With `frozen`, or in the place of the folder's own
        `state.safetensors`, it holds the whole state, as a host's loop needs it. `metadata` goes
        into the file's header.
        """
        path = Path(path)
        refuse_overwriting(path, [x for x in self._sources if x.exists()])
        whole = frozen or path.resolve() == (self._folder / layout.STATE_FILE).resolve()
        sums = {name for name in self._state if _accumulates(name)}
        names = set(self._state if whole else self._saved) - sums
        if sums and (self._get(ACCUMULATED) or (whole and self._accumulates)):
            names |= sums
        own = {layout.FORMAT: layout.FORMATS[-1], _SEED: str(self._seed), _RUNS: str(self._runs)}
        with drafts(path.parent) as scratch:
            write_state(
                scratch / path.name, {n: self._get(n) for n in names}, {**(metadata or {}), **own}
            )

    def load(self, path: StrPath) -> None:
        """Go on from a checkpoint, or from a state that a host saved. All goes in, or none does."""
        state, metadata = read_state(path)
        seed, runs = metadata.get(_SEED, str(self._seed)), metadata.get(_RUNS)
        if not (seed.isdecimal() and (runs is None or runs.isdecimal())):
            raise OrtgradError(f"{path} is damaged: its seed or its count of batches is no number.")
        if ACCUMULATED in state:
            self._start_accumulating()
        sums = {name for name in self._state if _accumulates(name)}
        needed = {
            n for n in self._saved if n.startswith(OPTIMIZER) or n + NEXT in self._train.outputs
        }
        state = self._fitted(state, needed | sums if ACCUMULATED in state else needed - sums, path)
        emptied = {name: np.zeros_like(self._get(name)) for name in sums - {ACCUMULATE, *state}}
        others = {n for n in state if n not in self._saved and not _accumulates(n)}
        self._saved |= {n for n in others if not np.array_equal(state[n], self._get(n))}
        values = self._state | self._put(emptied | state)
        self._state, self._seed, self._runs = values, int(seed), int(runs or state[layout.STEP])
        if not self._train.repeatable:
            warnings.warn(
                "Some of the model's random draws, such as those inside a loop, cannot be resumed. "
                "They will differ from an unbroken run's.",
                stacklevel=2,
            )

    def export(self, path: StrPath, outputs: Names = None) -> None:
        """Write the trained model for inference. By default it has every output but the loss."""
        model = read_graph(self._folder / layout.EVAL)
        results = [str(y.name) for y in model.graph.outputs]
        kept = [name for name in results if name != "loss"] or results
        weights = {name: self._get(name) for name in self._state if not name.startswith(OPTIMIZER)}
        trained = load_state(model, weights, outputs=kept if outputs is None else outputs)
        own = [*self._sources, *files_of(model), self._folder / layout.STATE_FILE]
        write_model(trained, path, own)

    def _advance(self, batch: State, settings: State) -> float:
        before, program = self._progress(), self._train
        values = self._state | self._put(batch | settings)
        results = program(values, program.outputs, [self._seed, self._runs + 1])
        loss = float(self._backend.get(results.pop("loss")))
        changed = {name.removesuffix(NEXT): value for name, value in results.items()}
        if not math.isfinite(loss) and not self._guarded:
            changed = {}
        self._state, self._runs = self._state | changed, self._runs + 1
        if self._progress() == before:
            cause = "its gradients are not finite" if math.isfinite(loss) else f"its loss is {loss}"
            warnings.warn(f"A batch was skipped: {cause}.", RuntimeWarning, stacklevel=3)
        return loss

    def _progress(self) -> list[float]:
        """What any batch changes, unless it is skipped and a lower loss scale cannot help."""
        counts = layout.STEP, ACCUMULATED, layout.LOSS_SCALE
        return [float(self._get(name)) for name in counts if name in self._state]

    def _start_accumulating(self) -> None:
        if ACCUMULATE in self._state:
            return
        model = read_graph(self._folder / layout.TRAIN)
        state = add_accumulation(model.graph, 1)
        places = {str(x.name): Input.of(x) for x in model.graph.inputs if x.name in state}
        program = Program(model, self._folder / layout.TRAIN, self._backend)
        self._places |= places
        self._train, self._state = program, self._state | self._put(state)

    @functools.cached_property
    def _evaluation(self) -> tuple[Program, BatchForm]:
        model = read_graph(self._folder / layout.EVAL)
        given = (x for x in model.graph.inputs if not x.is_initializer())
        form = BatchForm(x for x in given if x.name not in self._state)
        return Program(model, self._folder / layout.EVAL, self._backend), form

    def _fitted(self, state: State, needed: set[str], path: StrPath) -> State:
        hint = "Was it written for another model or optimizer?"
        if spare := sorted(state.keys() - self._places.keys()):
            raise OrtgradError(f"The model has no place for {quoted(spare)} of {path}. {hint}")
        if missing := sorted(needed - state.keys()):
            raise OrtgradError(f"{path} lacks {quoted(missing)}. {hint}")
        return {name: self._places[name].fitted(name, data) for name, data in state.items()}

    def _rates(self) -> list[str]:
        names = sorted(filter(_RATE.fullmatch, self._state), key=lambda name: (len(name), name))
        if not names:
            raise OrtgradError("The optimizer has no learning rate.")
        return names

    def _put(self, arrays: State) -> dict[str, Any]:
        return {name: self._backend.put(data) for name, data in arrays.items()}

    def _get(self, name: str) -> np.ndarray:
        return self._backend.get(self._state[name])


def batch_form(trainer: Trainer) -> BatchForm:
    """For `ortgrad train`, which checks a whole file before it starts."""
    return trainer._form


def _accumulates(name: str) -> bool:
    return name in (ACCUMULATE, ACCUMULATED) or (
        name.startswith(OPTIMIZER) and name.endswith(GRADIENT_SUM)
    )
