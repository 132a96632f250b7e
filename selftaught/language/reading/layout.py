"""Sorts a folder's files into topics and splits by their names, and says what it decided.

A file's topic is the first name on its path that says more than which split or which shard it is.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from selftaught.errors import listed
from selftaught.language.reading import companions
from selftaught.language.reading.names import (
    SPLIT_WORDS,
    Name,
    clean,
    format_of,
    is_counted,
    is_page,
    is_source,
    stem_of,
    without_shards,
    without_split,
)
from selftaught.language.reading.splits import find_splits

Parts = tuple[str, ...]
Tree = dict[str, "Tree | Path"]
SPLITS_KEPT = "its own splits are kept"
_NO_TOKENS = "not taken for token ids; if it holds some, give it a folder of its own and a name that is not a model's"


@dataclass
class _Placed:
    name: str
    path: Path
    split: str | None = None
    topic: str = ""
    is_loose: bool = True
    """Whether its topic is its own name, and no folder's."""
    in_split_folder: bool = False


class Layout:
    """`files` are found by their place, which need not be where they lie. `title` names a topic that has no name.

    `declared` is the depth of the folders whose names are known to be those of splits.
    """

    def __init__(self, root: Path, files: Mapping[Parts, Path], title: str, declared: int | None = None) -> None:
        self.root, self.declared = root, declared
        self.notes: list[str] = []
        tree: Tree = {}
        for parts in sorted(files):
            folder = tree
            for part in parts[:-1]:
                folder = folder.setdefault(part, {})  # type: ignore[assignment]
            folder[parts[-1]] = files[parts]
        placed = self._place(tree, (), None)
        if any(each.split not in (None, "train") for each in placed):
            self._match_held_out(placed)
        else:
            _gather_loose(placed)
            for each in placed:
                each.split = None
        self.topics: dict[str, list[Path]] = defaultdict(list)
        for each in placed:
            self.topics[clean(each.topic or title)].append(each.path)
        self.splits = {each.path: each.split for each in placed if each.split}

    def _place(self, tree: Tree, where: Parts, split: str | None) -> list[_Placed]:
        """The files in and below a folder that are kept. `split` is the one that the folder lies in."""
        tree = self._without_repository(tree)
        aside = [name for name, each in tree.items() if isinstance(each, Path) and companions.may_accompany(name)]
        entries = {name: each for name, each in tree.items() if name not in aside}
        sources = {name: sum(is_source(path.name) for path in _files(each)) for name, each in tree.items()}
        stems = {name: name if isinstance(each, dict) else stem_of(name) for name, each in entries.items()}
        shards = _shards(entries, stems)
        stems |= shards
        found = {} if split else self._splits(tree, stems, shards, sources, where)
        if where and not found and sum(sources.values()) > companions.SCRIPTS:
            return self._source_tree(tree, split)
        if len(merged := [name for name in shards if name not in found]) > 1 and not where:
            self.notes.append(f"{self.root}: numbered shards are read as one topic: {listed(merged, 3)}")
        labels = _distinct(tree, stems) | shards | {name: each.stem for name, each in found.items()}
        placed: dict[str, list[_Placed]] = {}
        for name, entry in entries.items():
            own = found[name].split if name in found else split
            label = inner.stem if split and (inner := without_split(stems[name])).split else labels[name]
            if isinstance(entry, Path):
                placed[name] = [_Placed(name, entry, own, label, in_split_folder=split is not None)]
                continue
            placed[name] = self._place(entry, (*where, name), own)
            if label and not (name == "data" and len(entries) == 1 and _is_wrapped(placed[name], tree)):
                for each in placed[name]:
                    each.topic, each.is_loose = label, False
        rest = [each for files in placed.values() for each in files]
        has_splits = not split and any(each.split for each in rest)
        reasons = companions.left_out(aside, [each.name for each in rest], has_splits)
        for name in (name for name in aside if name not in reasons):
            placed[name] = [_Placed(name, tree[name], split, labels[name], in_split_folder=bool(split))]  # type: ignore[arg-type]
        reasons |= _beside_arrays(tree, placed, bool(where))
        self.notes += [f"{tree[name]}: skipped, {reason}" for name, reason in reasons.items()]
        return [each for name in tree if name not in reasons for each in placed[name]]

    def _without_repository(self, tree: Tree) -> Tree:
        """A card and `data/train-00000-of-00001.parquet` mark a repository of the Hub, whose data is all there."""
        shards = _files(data) if "README.md" in tree and isinstance(data := tree.get("data"), dict) else []
        if not any(is_counted(path.name) and format_of(path.name) != "text" for path in shards):
            return tree
        others = [name for name, each in tree.items() if companions.is_beside_data(name, isinstance(each, dict))]
        others = [name for name in others if not companions.is_paper(name) and not without_split(stem_of(name)).split]
        why = "it lies outside the data set's `data` folder; move it there to train on it"
        self.notes += [f"{path}: skipped, {why}" for name in others for path in _files(tree[name])]
        return {name: each for name, each in tree.items() if name not in others}

    def _splits(
        self, tree: Tree, stems: dict[str, str], shards: dict[str, str], sources: dict[str, int], where: Parts
    ) -> dict[str, Name]:
        declared = len(where) == self.declared or "dataset_dict.json" in tree
        found = find_splits(stems, shards, declared)
        # Folders of source code are splits only where nothing else stands beside them.
        if not all(name in found and not found[name].stem for name, count in sources.items() if count or name in stems):
            is_source_tree = bool(where) and sum(sources.values()) > companions.SCRIPTS
            data = {} if is_source_tree else {name: stem for name, stem in stems.items() if not sources[name]}
            if data != stems and not declared:
                found = find_splits(data, shards)
                found = found if any(each.split != "train" for each in found.values()) else {}
            if is_source_tree:
                return found
        for name, stem in stems.items():
            if name not in found and SPLIT_WORDS.get(stem.lower(), "train") != "train":
                why = "it is part of a source tree" if any(sources.values()) else "no `train` stands beside it"
                why = "it is one page among others" if is_page(name) and sum(map(is_page, stems)) > 1 else why
                self.notes.append(
                    f"{self.root.joinpath(*where, name)}: read like any other text, not as a split: {why}"
                )
        return found

    def _source_tree(self, tree: Tree, split: str | None) -> list[_Placed]:
        files = _files(tree)
        self.notes += [f"{path}: skipped, {_NO_TOKENS}" for path in files if format_of(path.name) == "tokens"]
        return [_Placed(path.name, path, split) for path in files if format_of(path.name) != "tokens"]

    def _match_held_out(self, placed: list[_Placed]) -> None:
        """Give each held-out file a topic that has training text, where it is plain which."""
        _gather_loose(placed)
        trained = {each.topic for each in placed if each.split in (None, "train")}
        marked = {each.topic for each in placed if each.split == "train"} or trained
        strays = [each for each in placed if each.topic not in trained]
        for each in strays:
            each.topic = min(marked) if len(marked) == 1 else each.topic or str(each.split)
        divided = {each.topic for each in placed if each.split}
        for each in placed:
            each.split = each.split or ("train" if each.topic in divided else None)
        parts = [
            f"{split} ({listed(names, 3)})"
            for split in ("train", "validation", "test")
            if (names := [each.path.name for each in placed if each.split == split])
        ]
        self.notes.append(f"{self.root}: {SPLITS_KEPT}: {'; '.join(parts)}")
        if strays and len(marked) > 1:
            self.notes.append(
                f"{listed([str(each.path) for each in strays], 3)}: never trained on, but named after no topic. To be "
                "scored, held-out text needs its topic's name in its path, or in a field that --data.topic_field names"
            )


def _files(entry: Tree | Path) -> list[Path]:
    return [entry] if isinstance(entry, Path) else [path for each in entry.values() for path in _files(each)]


def _is_wrapped(placed: list[_Placed], beside: Tree) -> bool:
    """Whether a lone folder `data` is the Hub's, which is no topic."""
    is_published = "README.md" in beside and all(format_of(each.name) != "text" for each in placed)
    return is_published or any(each.split for each in placed)


def _shards(entries: Tree, stems: dict[str, str]) -> dict[str, str]:
    """What is left of the name of each entry that is a numbered shard."""
    found: dict[str, str] = {}
    for folders in (False, True):
        own = {name: stem for name, stem in stems.items() if isinstance(entries[name], dict) == folders}
        rests = without_shards(set(own.values()), folders)
        found |= {name: rests[stem] for name, stem in own.items() if stem in rests}
    return found


def _distinct(tree: Tree, stems: dict[str, str]) -> dict[str, str]:
    """Each entry's stem, or its whole name where another has that stem too."""
    shorts = {name: stems.get(name, stem_of(name)) for name in tree}
    claims = Counter(each for name, short in shorts.items() for each in {name, short})
    return {name: short if claims[short] == 1 else name for name, short in shorts.items()}


def _beside_arrays(tree: Tree, placed: dict[str, list[_Placed]], is_inside: bool) -> dict[str, str]:
    """Either a folder's arrays are its text in tokens, or they are something else among its text."""
    own = {name: files[0] for name, files in placed.items() if isinstance(tree[name], Path)}
    arrays = [name for name in own if format_of(name) == "tokens"]
    reasons = {name: _NO_TOKENS for name in arrays if companions.is_weights(name) and not own[name].split}
    if not (arrays := [name for name in arrays if name not in reasons]):
        return reasons
    if "meta.pkl" in tree or any(own[name].split and not own[name].in_split_folder for name in arrays):
        others = (name for name in own if name not in arrays)
        return dict.fromkeys(others, "it lies beside token arrays, which may have been made from it") | reasons
    texts = [each.name for files in placed.values() for each in files if format_of(each.name) != "tokens"]
    is_stray = bool(texts) if is_inside else any(map(is_source, texts))
    return reasons | dict.fromkeys(arrays if is_stray else (), _NO_TOKENS)


def _gather_loose(placed: list[_Placed]) -> None:
    """The files of a split's folder are topics if the other splits have them too, and otherwise just documents."""
    loose = [each for each in placed if each.is_loose and each.in_split_folder]
    trained = {each.topic for each in loose if each.split == "train"}
    held = {each.topic for each in loose if each.split != "train"}
    are_records = all(format_of(each.name) != "text" for each in loose)
    if 2 * len(trained & held) < len(trained | held) and not (are_records and held <= trained):
        for each in loose:
            each.topic = ""
