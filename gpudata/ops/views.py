"""`Views`, and how the ops after it reach each view.

The views of one name are a draft of their own, with a row for each view of each sample, so that ops need not know of
views. When an op needs whole samples, or when all ops are done, the views are rendered and *gathered* into fields of
the batch. They are *scattered* into their own rows again for any op that follows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpudata.datasets.columns import content, field_of
from gpudata.datasets.sharing import taken
from gpudata.ops import arguments as arg
from gpudata.ops.base import LeftOut, Op, Trait, all_ops, checked_ops, rewritten, traits_of
from gpudata.ops.canvas import Geometry, spelled
from gpudata.ops.choices import by_turns
from gpudata.ops.collating import channels_first, collate, names_after_collating, rendered, sample_shape
from gpudata.ops.draft import Draft, ImageDraft, no_such_field, render_shared
from gpudata.ops.functions import add_collated, on_host, reopen, with_shape
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

Kind = tuple[int, Sequence[Op]]  # how many views, and their ops

_NEED_WHOLE_SAMPLES = Trait.USERS_CODE | Trait.MIXES_SAMPLES


@dataclass(frozen=True, repr=False)
class Views(Op):
    """Replace an image by several views of it, in fields of shape (batch, count, ...).

    views: `{name: (count, ops)}`. For views with different ops in one field, give a list of (count, ops). The views of
        one name must have one size within a sample.
    of: the image; by default the first.
    fields: the images and masks that go into the views with it. By default all masks do, and other images stay as they
        are and keep the masks too. Masks, boxes and the boxes' labels come as `name/FIELD`.

    Each view has its own draws. Ops before `Views` are the same for all views of a sample. Ops after it apply to every
    view, again with its own draws, and `fields=name` narrows them to one name. The picture is read and decoded once, as
    far as the views need it. Only small crops that lie far apart in a large array, or in a picture of over 64 MB, are
    read one by one.

    Among the ops of a view, fields have their old names, and a `Map` gets one view at a time. A value that it adds or
    changes comes as `name/FIELD`. After `Views`, a `Map`, a `MapBatch` or a mix takes whole samples with all their
    views, and an image that a `Map` adds in the views' shape moves with them from there on. A choice after `Views` may
    hold such ops or others, but not both.
    """

    views: Mapping[str, Kind | Sequence[Kind]]
    _: KW_ONLY
    of: str | None = None

    own_traits: ClassVar[Trait] = Trait.MAKES_VIEWS

    def check(self) -> None:
        names = list(self.views) if isinstance(self.views, Mapping) else []
        if not names or not all(isinstance(name, str) and name for name in names):
            raise ValueError(f'give names with (count, ops), as in {{"big": (2, [...])}}, not {self.views!r:.200}')
        if self.of is not None:
            arg.field_name("of", self.of)
        kinds = {name: _kinds(name, given) for name, given in self.views.items()}
        object.__setattr__(self, "views", {name: own if own[1:] else own[0] for name, own in kinds.items()})
        if Trait.MAKES_VIEWS in traits_of(self.children):
            raise ValueError("views cannot have views of their own")
        if Trait.MIXES_SAMPLES in traits_of(self.children):
            raise ValueError("an op that works on the whole batch, such as a mix, must come after the views")
        for name, own in kinds.items():
            if any(Trait.WHOLE_BATCH in traits_of(rest) for rest in _parted(own)[1]):
                raise ValueError(f"MapBatch and PadBatch take all views of {name!r} at once. Put them after the views")
        if any(op.outputs_per_sample > 1 for op in all_ops(self.children)):
            raise ValueError("in place of patches=, raise the count of the views")

    @property
    def children(self) -> tuple[Op, ...]:
        return tuple(op for name in self.views for _, ops in self._kinds_of(name) for op in ops)

    @property
    def view_ops(self) -> Mapping[str, Sequence[Op]]:
        return {name: self._kinds_of(name)[0][1] for name in self.views}

    def apply(self, draft: Draft, draws: "Draws") -> None:
        self._divide(draft)
        for name in self.views:
            views = draft.views[name]
            views.borrow(draft)
            own_draws = views.draws(draws)
            for place, op in enumerate(_merged(self._kinds_of(name))):
                reopen(views)
                op.apply(views, own_draws.child(place))
            reopen(views)

    def _kinds_of(self, name: str) -> Sequence[Kind]:
        given: Any = self.views[name]
        return [given] if isinstance(given[0], int) else given

    def _divide(self, draft: Draft) -> None:
        """Move the image, and all that follows it, to a draft for each name."""
        images = self._images(draft)
        names = [image.name for image in images]
        for boxes in [name for name in draft.boxes if draft.owner_of(name) in names]:
            names += [boxes, *(label for label in draft.fields[boxes].labels if label in draft.fields)]
        for image in images:
            image.share()
        counts = {name: sum(count for count, _ in self._kinds_of(name)) for name in self.views}
        own = list(dict.fromkeys(names))
        made = {name: ViewsDraft(draft, name, count, own[0], own) for name, count in counts.items()}
        if not self.names and any(not image.is_mask and image.name not in names for image in draft.images.values()):
            unclaimed = [image.name for image in images[1:] if not image.follows]  # they may be those images' masks
            names = [name for name in names if name not in unclaimed]
        draft.remove(names)
        for views in made.values():
            if clashes := [name for name in views.public_names() if name in draft.fields or name in draft.views]:
                raise ValueError(f"Views: there is a field named {clashes[0]!r} already. Give the views another name")
        draft.views |= made

    def _images(self, draft: Draft) -> list[ImageDraft]:
        """The image, and then the images and masks that go with it."""
        images = self.images(draft, masks=True)
        main = self.of or min(images, key=lambda image: image.is_mask).name
        draft.check_names(self.name, [main])
        if main not in draft.images:
            raise ValueError(f"Views: of={main!r} must name an image, but that is {draft.fields[main]}")
        others = images if self.names else [image for image in images if image.is_mask and not image.follows]
        return draft.with_followers([draft.images[main], *(image for image in others if image.name != main)])


def _kinds(name: str, given: Any) -> tuple[Kind, ...]:
    """What a user gave for one name, as a tuple of (count, ops)."""
    is_list = isinstance(given, list | tuple) and given and all(isinstance(one, list | tuple) for one in given)
    kinds = given if is_list else [given]
    if not all(isinstance(kind, list | tuple) and len(kind) == 2 and not isinstance(kind[0], Op) for kind in kinds):
        raise ValueError(f"{name!r} must be (count, ops), as in (2, [RandomResizedCrop(224)]), not {given!r:.200}")
    return tuple((arg.whole(f"the count of {name!r}", count), checked_ops(ops)) for count, ops in kinds)


def _merged(kinds: Sequence[Kind]) -> list[Op]:
    """One list of ops for all the views of a name: those that all begin with, and then each kind's own."""
    common, rests = _parted(kinds)
    return [*common, by_turns([count for count, _ in kinds], rests)] if any(rests) else common


def _parted(kinds: Sequence[Kind]) -> tuple[list[Op], list[Sequence[Op]]]:
    """The ops that all kinds begin with, and the rest of each kind's ops."""
    lists = [ops for _, ops in kinds]
    common = [ops[0] for ops in takewhile(lambda ops: ops.count(ops[0]) == len(ops), zip(*lists, strict=False))]
    return common, [ops[len(common) :] for ops in lists]


class ViewsDraft(Draft):
    """The draft of one name's views. In it, the image and what follows it have their old names.

    each: how many views, and so rows, a sample has.
    main: the image's old name.
    fields_before: the batch's fields that stand before these.
    adopted: the images that a function added to whole samples, which keep their names.
    given: `public_names` as they were when the views were gathered.
    others: the names of the batch's other fields at that time.
    """

    def __init__(self, parent: Draft, name: str, each: int, main: str, names: Sequence[str]) -> None:
        origin, samples = parent.origin, np.arange(parent.count).repeat(each)
        super().__init__(
            len(samples),
            lambda row, field: origin(row // each, field),
            parent.job,
            parent.workers,
            parent.meter,
            parent.layout,
            parent.ragged is True,
        )
        self.name, self.each, self.stage = name, each, parent.stage
        self.fields_before = list(takewhile(main.__ne__, parent.fields))
        self.main, self.indices, self.foregrounds = main, parent.indices[samples], parent.foregrounds
        self.adopted: set[str] = set()
        self.given: dict[str, str] = {}
        self.others: set[str] = set()
        self._lent: dict[str, Any] = {}
        for key in names:
            self.fields[key] = parent.fields[key]
            if key in parent.images:
                self.images[key] = parent.images[key].take(samples)
            elif key in parent.boxes:
                self.boxes[key] = parent.boxes[key].take(samples)
            elif key in parent.values:  # keypoints come with their boxes
                self.values[key] = taken(parent.values[key], self.fields[key], samples)

    def borrow(self, parent: Draft) -> None:
        """Let ops see the batch's other values as they are now. Those are delivered only if an op changes them."""
        self.remove([key for key in self._lent if self._is_as_lent(key)])
        self._lent, samples = {}, np.arange(parent.count).repeat(self.each)
        for key in [key for key in parent.values if key not in self.fields]:
            self._lent[key] = taken(parent.values[key], parent.fields[key], samples)
            self.add_value(key, self._lent[key], parent.fields[key])

    def draws(self, draws: "Draws") -> "Draws":
        """The random numbers for each view, from those of its sample."""
        positions = draws.positions[:, np.newaxis] * self.each + np.arange(self.each)
        return replace(draws.child("views", self.name), positions=positions.ravel())

    def public(self, name: str) -> str:
        """The name in a batch of one of these fields."""
        if name in (self.main, f"{self.main}_valid"):
            return self.name + name.removeprefix(self.main)
        return name if name.removesuffix("_valid") in self.adopted else f"{self.name}/{name}"

    def public_names(self) -> dict[str, str]:
        """The fields that it gives to a batch, as a map from their names there to their names here."""
        return {self.public(name): name for name in names_after_collating(self) if not self._is_as_lent(name)}

    def _is_as_lent(self, name: str) -> bool:
        if name not in self._lent or name not in self.values:
            return False
        now, before = self.values[name], self._lent[name]
        return now is before or content(list(now)) == content(list(before))


def apply_op(op: Op, draft: Draft, draws: "Draws") -> None:
    """Apply an op to a batch, and with draws of their own to each of its views."""
    _scatter_views(draft)
    if not draft.views or Trait.MAKES_VIEWS in op.traits:
        op.apply(draft, draws)
        return
    names = {name: views.public_names() for name, views in draft.views.items()}
    in_views = {public for own in names.values() for public in own}
    if op.traits & _NEED_WHOLE_SAMPLES:
        touching = [one for one in all_ops([op]) if not one.children and _touches(one, in_views)]
        if touching:
            _check_whole(op, touching, draft)
            gather_views(draft, None if Trait.ON_HOST in op.traits else draft.layout)
        _apply_whole(op, draft, draws)
        return
    known = [*in_views, *draft.fields]
    if wrong := [name for name in op.names if name not in known]:
        raise no_such_field(op.name, wrong[0], sorted(known))
    for name, views in draft.views.items():
        views.job = draft.job
        views.borrow(draft)
        _apply_narrowed(rewritten(op, partial(_for_views, names[name])), views, views.draws(draws))
    has_image = any(not image.is_mask for image in draft.images.values())
    _apply_narrowed(rewritten(op, partial(_for_the_rest, in_views, has_image)), draft, draws)


def _apply_whole(op: Op, draft: Draft, draws: "Draws") -> None:
    """Apply an op to whole samples. A mix takes all frames of all views in a row, so it does not get their reshape."""
    gathered = [image for name, image in draft.images.items() if any(name in one.given for one in draft.gathered)]
    shapes = {} if Trait.USERS_CODE in op.traits else {image: image.reshape for image in gathered}
    for image in shapes:
        image.reshape = None
    op.apply(draft, draws)
    for image, reshape in shapes.items():
        image.reshape = reshape


def _apply_narrowed(op: Op, draft: Draft, draws: "Draws") -> None:
    """Apply an op, unless all its parts were left out."""
    if not all(one.children or one == LeftOut() for one in all_ops([op])):
        op.apply(draft, draws)


def _for_views(names: Mapping[str, str], op: Op) -> Op | None:
    """The op as it applies to the views with these `public_names`. None leaves that to the ops within it."""
    if op.names:
        own = [names[name] for name in op.names if name in names]
        op = replace(op, fields=own) if own else LeftOut()
    elif op.children:
        return None
    elif Trait.RECODES_LABELS in op.traits:
        return LeftOut()
    return replace(op, of=names[op.of]) if isinstance(op, Geometry) and op.of and op.of in names else op


def _for_the_rest(in_views: set[str], has_image: bool, op: Op) -> Op | None:
    """The op as it applies to the fields that are in no view. None leaves that to the ops within it."""
    if op.names:
        own = [name for name in op.names if name not in in_views]
        return replace(op, fields=own) if own else LeftOut()
    if op.children:
        return None
    return op if has_image or Trait.RECODES_LABELS in op.traits else LeftOut()


def _touches(op: Op, in_views: set[str]) -> bool:
    return bool(in_views.intersection(op.names)) if op.names else Trait.RECODES_LABELS not in op.traits


def _check_whole(op: Op, touching: Sequence[Op], draft: Draft) -> None:
    """Raise unless these ops, which are `op` or within it, can work on whole samples."""
    if single := [one.name for one in touching if not one.traits & _NEED_WHOLE_SAMPLES]:
        raise ValueError(
            f"{op.name} holds {single[0]}, which works on each view, beside an op that takes whole samples. "
            f"Put {single[0]} in a choice of its own, or put {op.name} among the ops of the views"
        )
    for views in draft.views.values():
        objects = [*views.boxes, *(name for name, field in views.fields.items() if field.has_instances)]
        for mix in touching:
            if objects and Trait.MIXES_SAMPLES in mix.traits and _touches(mix, {views.name}):
                cause = f"{mix.name} cannot mix the objects in {views.public(objects[0])!r}"
                raise ValueError(f"{cause}: leave them out of the dataset's fields=")


def gather_views(draft: Draft, layout: str | None) -> None:
    """Render the views in this layout, and make them fields of the batch: images whose frames are the views."""
    if not draft.views:
        return
    every, draft.views = list(draft.views.values()), {}
    draft.gathered = every
    images = [image for one in (*every, draft) for image in one.images.values()]
    render_shared(draft.job, ((image, channels_first(image, layout)) for image in images))
    ragged = draft.ragged
    for views in reversed(every):
        names = views.given = views.public_names()
        views.job, views.layout = draft.job, layout
        stacked = {own: image for own, image in views.images.items() if not image.field.has_instances}
        for image in stacked.values():
            _check_sizes(views, image)
            first = channels_first(image, layout)
            image.continue_from(image.render(draft.job, first), draft.job, first)
        views.remove([name for name in views.values if name not in names.values()])
        lists = [own for name, own in names.items() if ragged is True or name in (ragged or ())]
        views.ragged = (*stacked, *lists)
        arrays = collate(views)
        for name, own in names.items():
            if own in stacked:
                draft.add_image(_as_frames(views, stacked[own], layout))
            else:
                if own in views.images:  # a plane for each object of each view is no image, and values lie on the host
                    arrays[own] = on_host(draft, draft.job.deliver({own: arrays[own]})[own])
                column = _by_sample(arrays[own], views.each)
                draft.add_value(name, column, field_of(column[0]))
        draft.reorder([*views.fields_before, *names])
    for views in every:
        views.others = draft.fields.keys() - views.given.keys()


def _check_sizes(views: ViewsDraft, image: ImageDraft) -> None:
    sizes = image.plan.full_sizes.reshape(views.count // views.each, views.each, -1)
    if (odd := (sizes != sizes[:, :1]).any(axis=(1, 2))).any():
        found = " and ".join(dict.fromkeys(map(spelled, sizes[odd.argmax()].tolist())))
        raise ValueError(
            f"the views {views.name!r} of one sample are {found}. Crop or resize them to one size, "
            "or give them different names"
        )


def _as_frames(views: ViewsDraft, image: ImageDraft, layout: str | None) -> ImageDraft:
    """A rendered image of the views as an image of the batch, whose frames are a sample's views."""
    field, each, inner = image.field, views.each, image.twin(image.name)
    frames = each * (field.frames or 1)
    shape = (frames, *(field.shape or ())[field.frames is not None :])
    gathered = image.regrouped(views.public(image.name), replace(field, frames=frames, shape=shape, encoded=False))
    gathered.follows = image.follows and views.public(image.follows)
    if field.frames is not None or image.reshape is not None:  # there is no letter for a second axis of frames
        if layout is not None and image.reshape is None:
            gathered.field = gathered.field.with_channels(image.plan.channels, first=layout == "NCHW")
        split = gathered.field.stored_axes.split
        gathered.reshape = lambda whole: (each, *sample_shape(inner, layout, *split(whole)[2]))
    return gathered


def _by_sample(column: Array | list[Any], each: int) -> Any:
    if isinstance(column, list):
        return [column[first : first + each] for first in range(0, len(column), each)]
    return column.reshape(len(column) // each, each, *column.shape[1:])


def _scatter_views(draft: Draft) -> None:
    """Give gathered views their own rows again, unless a function has made a plain image of them."""
    every, draft.gathered = draft.gathered, []
    for before in every:
        kept = [name for name, own in before.given.items() if name in draft.images and own in before.images]
        if kept and _has_views(draft.images[kept[0]], before.images[before.given[kept[0]]]):
            draft.views[before.name] = _scattered(draft, before, draft.images[kept[0]])
        elif boxes := [name for name in map(before.public, before.boxes) if name in draft.fields]:
            raise ValueError(
                f"ops cannot follow a function that gives the boxes {boxes[0]!r} without their views {before.name!r}. "
                "Put it last, or among the ops of the views"
            )


def _has_views(image: ImageDraft, before: ImageDraft) -> bool:
    """Whether a gathered image still has an axis for its views, and then those that a view had."""
    if image.reshape is not None or before.reshape is not None:
        return image.reshape is not None  # a function that has had it leaves none
    if before.field.frames is None:
        return image.field.frames is not None
    return len(image.field.shape or ()) == 1 + len(before.field.shape or ())


def _scattered(draft: Draft, before: ViewsDraft, main: ImageDraft) -> ViewsDraft:
    """A new draft of some gathered views, whose fields leave the batch. A function may have changed their count."""
    names = {name: own for name, own in before.given.items() if name in draft.fields}
    for name, image in draft.images.items():
        is_like = image.field.frames == main.field.frames and np.array_equal(image.plan.sizes, main.plan.sizes)
        is_new = name not in names and name not in before.others
        if is_new and image.field.frames and (is_like or name.startswith(f"{before.name}/")):
            names[name] = name
            before.adopted.add(name)
    owns = {name: own for name, own in names.items() if name in draft.images}
    images = [_by_view(draft, draft.images[name], own, before.images.get(own), names) for name, own in owns.items()]
    columns = {own: _end_to_end(draft.values[name]) for name, own in names.items() if name in draft.values}
    counts = {image.name: len(image.plan.sizes) for image in images} | {own: len(one) for own, one in columns.items()}
    rows = counts[names[main.name]]
    if odd := [own for own, count in counts.items() if count != rows]:
        raise ValueError(f"ops cannot follow a function whose {before.public(odd[0])!r} lacks an entry for each view")
    draft.remove(names)
    views = ViewsDraft(draft, before.name, rows // draft.count, before.main, ())
    views.fields_before, views.adopted = before.fields_before, before.adopted
    for image in images:
        views.add_image(image)
    add_collated(views, columns, before.fields)
    views.reorder(names.values())
    return views


def _by_view(
    draft: Draft, image: ImageDraft, name: str, before: ImageDraft | None, names: Mapping[str, str]
) -> ImageDraft:
    """The reverse of `_as_frames`, after a mix or a function. `before` is the image that went in."""
    field = image.field
    if before is not None and image.reshape is not None:  # no function has had it
        views = image.regrouped(name, before.field)
        views.reshape = before.reshape
    elif before is not None and before.field.frames is not None:
        arrays = [view for sample in rendered(draft, image, None) for view in sample]
        field = with_shape(replace(before.field, dtype=field.dtype), arrays[0].shape)
        views = ImageDraft(name, field, draft.job.as_pixels(arrays, field.stored_axes))
        views.inherit(image)
    elif field.frames:
        views = image.regrouped(name, replace(field, frames=None, shape=(field.shape or ())[1:]))
    else:
        raise ValueError(f"ops cannot follow a function that gives {image.name!r} without an axis for its views")
    views.plan.dtype, views.follows = image.plan.dtype, names.get(image.follows or "")
    return views


def _end_to_end(column: Any) -> Any:
    """The reverse of `_by_sample`."""
    if isinstance(column, np.ndarray):
        return np.concatenate(column) if column.ndim > 1 else column
    return [view for sample in column for view in sample]
