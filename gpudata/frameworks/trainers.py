"""What Lightning, accelerate and Hugging Face's Trainer need of a loader: following their epochs, and a sampler.

Lightning tells a loader only the number of each epoch, through `sampler.set_epoch`. It may do so after it has made the
pass. It may also go through a short loader many times in one epoch, and it draws a batch ahead if it knows no length.

Passes that must differ although they get no epoch numbers of their own take their laps from a *series*, which is a
range of lap numbers that no other pass uses.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gpudata.loading.engine import Engine
from gpudata.loading.epochs import Place
from gpudata.loading.state import State, place_in, to_state
from gpudata.ops import arguments as arg
from gpudata.runtime.launchers import seed_of_workers

_LAPS_A_SERIES = 2**40  # no run has as many, so the laps of one series repeat none of another's
_SERIES = 2**22
_TRAINERS_EPOCH, _VOID_EPOCHS = "trainers_epoch", "void_epochs"  # keys of a state, absent unless needed


class Pacer:
    """The passes over an engine, kept in step with a trainer's epochs. Without a trainer, each is the next epoch."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._announced: int | None = None  # the epoch that the trainer has announced, until a pass takes it up
        self._trainers_epoch: int | None = None  # the trainer's number for the latest pass
        self._saved_epoch: int | None = None  # the trainer's number in a loaded state, until its pass begins
        self._doubtful_epoch: int | None = None  # the epoch after that, which the trainer may count and not run
        self._void_epochs = 0  # how many epochs it has counted and not run. All numbers here leave them out
        self._reads_ahead = False  # whether the trainer draws each batch one step early
        self._in_reserve: Place | None = None  # the place of a batch that it has drawn and not yet trained on
        self._pass: object = None
        self._first, self._drawn = engine.epochs.place, 0  # where that pass began, and how many batches it gave
        # A DataLoader's workers make their loaders anew for each epoch, and would all begin with the same lap.
        seed = seed_of_workers(engine.options.shard, engine.shard)
        self._series = 0 if seed is None else 1 + seed % _SERIES

    def current(self) -> Engine:
        """The engine, which is replaced if the ranks have changed."""
        self.engine = self.engine.for_present_ranks()
        return self.engine

    @property
    def place(self) -> Place:
        """Where a checkpoint would resume."""
        return self._in_reserve or self.engine.epochs.place

    def state(self) -> State:
        identity = self.current().identity
        state = to_state(self.place, identity)
        if self._trainers_epoch not in (None, self.place.epoch):
            state[_TRAINERS_EPOCH] = self._trainers_epoch
        if self._void_epochs:
            state[_VOID_EPOCHS] = self._void_epochs
        return state

    def resume(self, state: Mapping[str, Any]) -> None:
        engine = self.current()
        place = place_in(state, engine.identity)
        saved_epoch = arg.whole(f"the state's {_TRAINERS_EPOCH}", state.get(_TRAINERS_EPOCH, place.epoch), 0)
        void_epochs = arg.whole(f"the state's {_VOID_EPOCHS}", state.get(_VOID_EPOCHS, 0), 0)
        engine.epochs.resume(place)
        self._forget_trainer()
        self._saved_epoch, self._void_epochs = saved_epoch, void_epochs
        self._doubtful_epoch = None if place.step == 1 else saved_epoch + 1  # epochs may be meant to have one step

    def set_epoch(self, epoch: int) -> None:
        self.current().epochs.set_epoch(epoch)
        self._forget_trainer()

    def announce(self, epoch: int) -> None:
        """Note that a trainer's epoch begins: with the next pass, or with one that has already given it a batch."""
        epochs = self.current().epochs
        epochs.end_if_delivered()
        self._notice_void_epoch(epoch - self._void_epochs)
        self._announced = epoch = max(epoch - self._void_epochs, 0)
        if not epochs.is_running:
            self._go_to(epoch)
        elif epochs.steps is None and self._drawn == 1:
            self._reads_ahead, self._in_reserve = True, self._first

    def end_if_delivered(self) -> None:
        if self.engine.is_usable:
            self.engine.epochs.end_if_delivered()

    def begin(self) -> Iterator[Any]:
        batches = self.current().batches()
        self._pass, self._in_reserve = object(), None
        return self._paced(batches, self._pass)

    def _paced(self, batches: Iterator[Any], this_pass: object) -> Iterator[Any]:
        epochs, saved_epoch = self.engine.epochs, self._saved_epoch
        if self._pass is this_pass:
            self._choose_start()
        has_length, place = epochs.steps is not None, epochs.place
        try:
            for batch in batches:
                self._drawn += 1
                self._in_reserve = place if self._reads_ahead and not has_length else None
                place = epochs.place
                yield batch
                if self._announced is not None and self._drawn == 1 and self._pass is this_pass:
                    self._take_up_late(self._announced, saved_epoch)
            self._in_reserve = None
        except GeneratorExit:
            if self._trainers_epoch is not None and self._pass is this_pass:  # a trainer just drops its last pass
                self.end_if_delivered()
            raise

    def _choose_start(self) -> None:
        epochs = self.engine.epochs
        self._reads_ahead &= self._announced is not None  # the trainer may be done, and this a plain loop
        if self._announced is not None:
            self._go_to(self._announced)
            self._take_up(self._announced)
        elif self._series and self.engine.resumable:
            place = epochs.upcoming()
            epochs.resume(place._replace(lap=self._series * _LAPS_A_SERIES + place.lap % _LAPS_A_SERIES))
        self._saved_epoch, self._first, self._drawn = None, epochs.upcoming(), 0

    def _notice_void_epoch(self, announced: int) -> None:
        """Let the loader's epoch go on if the trainer has counted an epoch that it did not run.

        With `max_steps`, Lightning resumes from the end of an epoch with an epoch of one step or none.
        """
        if self._doubtful_epoch is None or announced <= self._doubtful_epoch:
            return
        doubtful, self._doubtful_epoch, place = self._doubtful_epoch, None, self.place
        was_announced = doubtful in (self._announced, self._trainers_epoch)
        if was_announced and announced == doubtful + 1 and place.epoch == doubtful and place.step <= 1:
            self.engine.epochs.resume(place)
            self._saved_epoch, self._void_epochs = doubtful, self._void_epochs + 1

    def _go_to(self, epoch: int) -> None:
        """Make this epoch the next, unless a state from within it was loaded, or a stream cannot go back to it."""
        epochs = self.engine.epochs
        if epoch != self._saved_epoch and (self.engine.resumable or epoch > epochs.upcoming().epoch):
            epochs.set_epoch(epoch)
            self._saved_epoch = self._in_reserve = None

    def _take_up(self, epoch: int) -> None:
        """Give this pass the trainer's epoch. Further passes in it get a series, or they would repeat the next."""
        self._announced, self._trainers_epoch, self._series = None, epoch, 1 + epoch

    def _take_up_late(self, epoch: int, saved_epoch: int | None) -> None:
        """Give the trainer's epoch to a pass that has delivered a batch. It is an error if that was from another."""
        engine = self.engine
        epochs_differ = engine.resumable and (engine.options.is_shuffled or engine.ops)
        if epochs_differ and epoch not in (saved_epoch, drawn := engine.epochs.place.epoch):
            raise ValueError(
                f"the trainer drew a batch of epoch {drawn} before it said that this is epoch {epoch}, as Lightning "
                "does where it knows no length. Give the loader steps_per_epoch, the number of steps in an epoch"
            )
        self._take_up(epoch)

    def _forget_trainer(self) -> None:
        self._announced = self._trainers_epoch = self._saved_epoch = self._doubtful_epoch = self._in_reserve = None
        self._series = self._void_epochs = 0


class EpochSampler:
    """A sampler that only takes the number of each epoch, as a DistributedSampler does."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer

    def set_epoch(self, epoch: int) -> None:
        self._pacer.announce(arg.whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[int]:
        raise TypeError("a gpudata loader's sampler gives no indices. Loop over the loader itself")


def sampler_for(pacer: Pacer) -> EpochSampler:
    """A loader's sampler. Without shuffling it is a SequentialSampler too, as Lightning's `overfit_batches` needs."""
    data = sys.modules.get("torch.utils.data")
    if data is None or pacer.engine.options.is_shuffled:
        return EpochSampler(pacer)
    in_order: type[EpochSampler] = type("EpochSampler", (EpochSampler, data.SequentialSampler), {})
    return in_order(pacer)


class Steps:
    """A batch sampler and its collate function, with which a DataLoader gives the loader's own batches.

    `skip_first_batches` builds a DataLoader over `loader.dataset`, which has no ops. So each step here is an empty list
    of indices, and `batch` gives the loader's batch for the latest step. The steps that were skipped are never made.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._step = pacer, 0
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self._pacer.current().epochs.length()

    def __iter__(self) -> Iterator[list[int]]:
        """Endless steps. The DataLoader's pass ends when `batch` raises StopIteration."""
        self._batches = None
        for self._step in itertools.count():
            yield []

    def set_epoch(self, epoch: int) -> None:
        self._pacer.set_epoch(arg.whole("epoch", epoch, 0))

    def batch(self, samples: object) -> Any:
        if self._batches is None:
            self._batches = self._rest(self._pacer, self._step)
        return next(self._batches)

    @staticmethod
    def _rest(pacer: Pacer, step: int) -> Iterator[Any]:
        """The batches of the next epoch, from `step` on."""
        epochs = pacer.current().epochs
        epochs.end_if_delivered()
        place = epochs.upcoming()
        skipped = max(min(step, epochs.steps or step) - place.step, 0)
        epochs.resume(place._replace(step=place.step + skipped, lap_step=place.lap_step + skipped))
        has_length = epochs.steps is not None
        yield from pacer.begin()
        if not has_length and step > (epochs.feed.steps or step):
            raise ValueError(
                f"{step:,} steps were to be skipped, but the stream's epoch has {epochs.feed.steps:,}. "
                "Give the loader that many steps_per_epoch, so that the trainer can count epochs"
            )
