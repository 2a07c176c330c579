"""`Trainer`, which runs the graphs of a training folder and keeps their state."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.errors import OrtgradError, warn
from ortgrad.export.folder import layout
from ortgrad.export.folder.accumulation import accumulation_state, check_count, is_accumulation
from ortgrad.export.folder.layout import ACCUMULATE, ACCUMULATED, NEXT, OPTIMIZER, State
from ortgrad.export.folder.state_files import read_state, write_state
from ortgrad.export.load_state import load_state
from ortgrad.export.onnx_model.files import StrPath, files_of, write_model
from ortgrad.files import drafts, refuse_overwriting
from ortgrad.graph.values import tensor
from ortgrad.names import Names, listed, quoted, unknown
from ortgrad.training.backends import backend_for
from ortgrad.training.batches import BatchSpec, InputSpec
from ortgrad.training.folders import Folder
from ortgrad.training.programs import Program

Batch = Mapping[str, Any]
_SEED, _RUNS = "ortgrad.seed", "ortgrad.runs"  # Keys of a checkpoint's metadata.
_RATE = re.compile(rf"{re.escape(layout.RATE)}(\.\d+)?")
_AT_ONCE, _NEVER = (np.array(count, np.int64) for count in (1, 2**31 - 1))


class Trainer:
    """Trains the folder that `export_training` wrote, with no PyTorch.

    The state stays on the device between steps. A batch maps the names of the model's inputs to
    arrays. A call that fails or is interrupted leaves the state consistent.

    Args:
        directory: the folder. Training starts from its `state.safetensors`.
        device: "cpu", "webgpu", "cuda", or with a number, "cuda:1".
        kernels: "generated" uses kernels that are compiled for the model, on a CPU where they can
            run. "standard" uses only ONNX Runtime's own.
        seed: determines the model's random draws, such as dropout's.
        accumulate: how many batches `step` waits for before it updates. By default, as exported.
    """

    def __init__(
        self,
        directory: StrPath,
        device: str = "cpu",
        *,
        kernels: str = "generated",
        seed: int = 0,
        accumulate: int | None = None,
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OrtgradError(f"`seed` must be a whole number from 0 up, not {seed!r}.")
        if accumulate is not None:
            check_count(accumulate)
        self._backend, self._seed, self._runs = backend_for(device, kernels), int(seed), 0
        self._folder = folder = Folder(directory)
        self._specs = dict(folder.state)
        state = self._checked_state(
            read_state(folder.state_file)[0], set(folder.state), folder.state_file
        )
        if any(x.dtype == np.float16 and n.endswith(".exp_avg_sq") for n, x in state.items()):
            warn(
                "An earlier ortgrad wrote this folder with Adam's moments in float16, where they "
                "underflow and training can diverge. Export it again for float32 ones."
            )
        self._state = self._put(state)
        # The entries that every checkpoint holds.
        self._required = {n for n in state if n in folder.changing or n.startswith(OPTIMIZER)}
        self._replaced = set[str]()  # The frozen weights that `load` has changed.
        self._program: Program | None = None
        if accumulate is not None and accumulate != self.batches_per_step:
            self._start_accumulating()
            self._state |= self._put({ACCUMULATE: np.array(accumulate, np.int64)})
        self._training()

    @property
    def inputs(self) -> list[str]:
        """The names of a batch's arrays."""
        return list(self._folder.batch.inputs)

    @property
    def steps(self) -> int:
        """How many times the optimizer has updated the weights."""
        return int(self._get(layout.STEP))

    @property
    def batches_per_step(self) -> int:
        """How many batches `step` waits for before it updates."""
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
        self._state |= self._put({n: np.array(x, self._specs[n].dtype) for n, x in pairs})

    def step(self, batch: Batch, *, wait: bool = True) -> float:
        """Train on the batch, and return its loss before the update.

        The update is by the mean gradient of this batch and of those that `accumulate` has taken.
        It waits until there are `batches_per_step` of them, unless `wait` is false.
        A batch whose loss or gradients are not finite is skipped, with a warning.
        """
        return self._advance(
            self._folder.batch.arrays(batch), {} if wait else {ACCUMULATE: _AT_ONCE}
        )

    def accumulate(self, batch: Batch) -> float:
        """Add the batch's gradients to those of the next `step`, and return its loss."""
        arrays = self._folder.batch.arrays(batch)
        self._start_accumulating()
        return self._advance(arrays, {ACCUMULATE: _NEVER})

    def evaluate(self, batch: Batch, outputs: Names = None) -> dict[str, np.ndarray]:
        """`loss` and the model's other outputs in evaluation mode, or only those in `outputs`."""
        program = self._evaluation
        names = program.outputs if outputs is None else listed(outputs)
        for name in (name for name in names if name not in program.outputs):
            raise unknown("outputs", name, program.outputs, "output")
        results = program(self._state | self._put(program.batch.arrays(batch)), names, [self._seed])
        return {name: np.array(self._backend.get(y)) for name, y in results.items()}

    def save(
        self, path: StrPath, *, frozen: bool = False, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a checkpoint as safetensors, atomically.

        It holds only what training changes. With `frozen`, or in the place of the folder's own
        `state.safetensors`, it holds the whole state, as a host's loop needs it. `metadata` goes
        into the file's header.
        """
        path = Path(path)
        refuse_overwriting(path, [x for x in self._folder.sources if x.exists()])
        in_place = path.resolve() == self._folder.state_file.resolve()
        whole, sums = frozen or in_place, self._accumulation_names()
        names = set(self._state if whole else self._required | self._replaced) - sums
        if sums and (self._get(ACCUMULATED) or (whole and ACCUMULATE in self._folder.state)):
            names |= sums
        if in_place and not names <= self._folder.state.keys():
            raise OrtgradError(
                f"{path} cannot hold accumulated gradients, since the folder was exported without "
                "`accumulate`. Finish the step first, or save under another name."
            )
        header = {layout.FORMAT: layout.FORMATS[-1], _SEED: str(self._seed), _RUNS: str(self._runs)}
        with drafts(path.parent) as scratch:
            write_state(
                scratch / path.name,
                {n: self._get(n) for n in names},
                {**(metadata or {}), **header},
            )

    def load(self, path: StrPath) -> None:
        """Resume from a checkpoint, or from a host's state. Nothing changes if it fails."""
        state, metadata = read_state(path)
        seed, runs = metadata.get(_SEED, str(self._seed)), metadata.get(_RUNS)
        if not (seed.isdecimal() and (runs is None or runs.isdecimal())):
            raise OrtgradError(f"{path} is damaged: its seed or its count of batches is no number.")
        if ACCUMULATED in state:
            self._start_accumulating()
        sums = self._accumulation_names()
        required = self._required | sums if ACCUMULATED in state else self._required - sums
        state = self._checked_state(state, required, path)
        # A Trainer's checkpoint omits a frozen weight only if it had the folder's value.
        reverted = self._exported(self._replaced - state.keys()) if runs else {}
        frozen = state.keys() - self._required - sums
        replaced = {n for n in frozen if not np.array_equal(state[n], self._get(n))}
        values = self._state | self._put(self._empty_sums() | reverted | state)
        self._state, self._seed, self._runs = values, int(seed), int(runs or state[layout.STEP])
        self._replaced = (self._replaced | replaced) - reverted.keys()
        if not self._training().repeatable:
            warn(
                "Some of the model's random draws, such as those inside a loop, cannot be resumed. "
                "They will differ from an unbroken run's."
            )

    def export(self, path: StrPath, outputs: Names = None) -> None:
        """Write the trained model for inference. By default it has every output but the loss."""
        model = self._folder.read(layout.EVAL)
        results = [str(y.name) for y in model.graph.outputs]
        kept = [name for name in results if name != "loss"] or results
        weights = {name: self._get(name) for name in self._state if not name.startswith(OPTIMIZER)}
        trained = load_state(model, weights, outputs=kept if outputs is None else outputs)
        protected = [*self._folder.sources, *files_of(model), self._folder.state_file]
        write_model(trained, path, protected)

    def _advance(self, batch: State, settings: State) -> float:
        """Run the training graph once. `settings` overrides entries of the state for this run."""
        before, program = self._progress(), self._training()
        values = self._state | self._put(batch | settings)
        results = program(values, program.outputs, [self._seed, self._runs + 1])
        loss = float(self._backend.get(results.pop("loss")))
        changed = {name.removesuffix(NEXT): value for name, value in results.items()}
        if not math.isfinite(loss) and not self._folder.trained:
            changed = {}
        self._state, self._runs = self._state | changed, self._runs + 1
        if self._progress() == before:
            cause = "its gradients are not finite" if math.isfinite(loss) else f"its loss is {loss}"
            warnings.warn(f"A batch was skipped: {cause}.", RuntimeWarning, stacklevel=3)
        return loss

    def _progress(self) -> list[float]:
        """Counters that a batch changes, unless it is skipped and the loss scale stays."""
        counts = layout.STEP, ACCUMULATED, layout.LOSS_SCALE
        return [float(self._get(name)) for name in counts if name in self._state]

    def _exported(self, names: set[str]) -> State:
        """These entries of the folder's own state file."""
        path = self._folder.state_file
        state = self._checked_state(read_state(path)[0], names, path) if names else {}
        return {name: state[name] for name in names}

    def _accumulation_names(self) -> set[str]:
        return set(filter(is_accumulation, self._state))

    def _empty_sums(self) -> State:
        """Zeros for the gradient sums, and for the count of batches in them."""
        names = self._accumulation_names() - {ACCUMULATE}
        return {name: np.zeros_like(self._get(name)) for name in names}

    def _start_accumulating(self) -> None:
        if ACCUMULATE in self._state:
            return
        if not self._folder.trained:
            raise OrtgradError(
                "These files cannot accumulate gradients, since an earlier ortgrad wrote them. "
                "Export them again."
            )
        state = accumulation_state({name: self._get(name) for name in self._folder.trained}, 1)
        kinds = {name: ir.DataType.from_numpy(data.dtype) for name, data in state.items()}
        self._specs |= {
            n: InputSpec.of(tensor(n, kinds[n], data.shape)) for n, data in state.items()
        }
        self._program = None  # Free the old session before the next one loads.
        self._state = self._state | self._put(state)

    def _training(self) -> Program:
        if self._program is None:
            added = ACCUMULATE in self._state and ACCUMULATE not in self._folder.state
            self._program = Program(self._folder, layout.TRAIN, self._backend, added)
        return self._program

    @functools.cached_property
    def _evaluation(self) -> Program:
        return Program(self._folder, layout.EVAL, self._backend)

    def _checked_state(self, state: State, required: set[str], path: StrPath) -> State:
        """Check that the state has all of `needed` and nothing unknown, and convert its arrays."""
        hint = "Was it written for another model or optimizer?"
        if unknown_names := sorted(state.keys() - self._specs.keys()):
            raise OrtgradError(
                f"The model has no place for {quoted(unknown_names)} of {path}. {hint}"
            )
        if missing := sorted(required - state.keys()):
            raise OrtgradError(f"{path} lacks {quoted(missing)}. {hint}")
        return {name: self._specs[name].convert(name, data) for name, data in state.items()}

    def _rates(self) -> list[str]:
        names = sorted(filter(_RATE.fullmatch, self._state), key=lambda name: (len(name), name))
        if not names:
            raise OrtgradError("The optimizer has no learning rate.")
        return names

    def _put(self, arrays: State) -> dict[str, Any]:
        return {name: self._backend.put(data) for name, data in arrays.items()}

    def _get(self, name: str) -> np.ndarray:
        return self._backend.get(self._state[name])


def batch_spec(trainer: Trainer) -> BatchSpec:
    """The trainer's batch inputs, for `ortgrad train` to check a whole file before it starts."""
    return trainer._folder.batch


def discard_accumulated(trainer: Trainer) -> None:
    """Forget the gradients that are waiting for the next update."""
    trainer._state |= trainer._put(trainer._empty_sums())


def unload(trainer: Trainer) -> None:
    """Free the sessions, so that writing a large model does not raise the peak memory."""
    trainer._program = None
    vars(trainer).pop("_evaluation", None)
