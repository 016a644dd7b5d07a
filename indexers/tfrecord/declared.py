"""What a TFDS folder declares about its features: dtypes and shapes in features.json, class names in text files."""

import os
from collections.abc import Sequence
from dataclasses import replace

from indexers.access.paths import exists, read_texts
from indexers.columns import Feature
from indexers.errors import DataError
from indexers.remote.urls import is_url
from indexers.tfrecord import wire
from indexers.tfrecord.description import Declaration, declarations
from indexers.tfrecord.schema import Spec
from indexers.tfrecord.tfds import ADVICE, INFO, parse_json


def with_declarations(specs: dict[str, Spec], paths: Sequence[str]) -> dict[str, Spec]:
    """Add what the first shard's folder declares, if it is a TFDS folder."""
    folder = os.path.dirname(paths[0]) if len(paths) else ""
    if not specs or not exists(os.path.join(folder, INFO)):
        return specs
    path = os.path.join(folder, "features.json")
    try:
        declared = {one.name: one for one in declarations(parse_json(read_texts([path])[0], path))}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"is not a description of TFDS features: {error!r}", path=path, advice=ADVICE) from None
    classes = _class_names(folder, {name: declared.get(name) for name in specs})
    specs = dict(specs)
    for name, spec in specs.items():
        if name in declared and not spec.key.stepped:
            spec = specs[name] = _declared(spec, declared[name])
        if name in classes:
            specs[name] = replace(spec, feature=replace(spec.feature, classes=classes[name]))
    return specs


def _class_names(folder: str, features: dict[str, Declaration | None]) -> dict[str, tuple[str, ...]]:
    """Without a declaration, a slash in a name may be of nesting or of the key itself."""
    files = [
        (name, f"{stem}.labels.txt")
        for name, declared in features.items()
        for stem in ([declared.file_stem] if declared else dict.fromkeys(name.replace("/", sign) for sign in ".-"))
    ]
    if not is_url(folder):  # a feature's name may be one that no file can have
        side_files = set(os.listdir(folder or os.curdir))
        files = [(name, file) for name, file in files if file in side_files]
    texts = read_texts([os.path.join(folder, file) for _, file in files])
    return {
        name: tuple(line.strip() for line in text.split("\n") if line.strip())
        for (name, _), text in zip(files, texts, strict=True)
        if text is not None
    }


def _declared(spec: Spec, declaration: Declaration) -> Spec:
    """The spec as declared, or as it was where the declaration cannot be about what is stored."""
    _, dtype, shape, encoding = declaration
    if encoding == "picture":
        return _declared_picture(spec, declaration)
    feature = Feature("value", dtype, shape)
    if shape.count(None) > 1:
        return spec
    if encoding in ("bytes", "zlib") and spec.kind == wire.BYTES and not dtype.hasobject:
        return Spec(spec.key, spec.kind, (None,), feature, "zlib" if encoding == "zlib" else "raw", declared=True)
    kind = {"O": wire.BYTES, "f": wire.FLOATS}.get(dtype.kind, wire.INTEGERS)
    if spec.kind not in (kind, wire.NO_KIND) or (dtype.hasobject and len(shape) != 1):
        return spec
    return Spec(spec.key, kind, shape, feature, declared=True)


def _declared_picture(spec: Spec, declaration: Declaration) -> Spec:
    """Floats and alpha, which a picture column would not give, are decoded as they are read."""
    _, dtype, shape, _ = declaration
    if spec.encoding != "picture" or len(shape) != 3:
        return spec
    if (dtype.name, shape[2]) in (("float32", 1), ("uint8", 2), ("uint8", 4)):
        return Spec(spec.key, spec.kind, (), Feature("image", dtype, shape), "bands", declared=True)
    return spec
