"""What the names of keypoints and classes say about left and right, and about up and down."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

_Pairs = Sequence[Sequence[str]]


def _pairs(text: str) -> _Pairs:
    """Parse "left/right up/down" into pairs of opposites."""
    return [pair.split("/") for pair in unicodedata.normalize("NFKC", text).split()]


# Stems count anywhere in a name, and words only where they stand alone.
_SIDE_STEMS = _pairs(
    "left/right link/recht gauche/droit gauche/droite izquierd/derech esquerd/direit sinistr/destr "
    "sinister/dexter vänst/hög venstre/højre venstre/høyre лев/прав лів/прав 左/右 왼/오른"
)
_SIDE_WORDS = _pairs(
    "l/r lt/rt lft/rgt izq/der sx/dx g/d lewy/prawy lewa/prawa lewe/prawe sol/sağ kiri/kanan "
    "trái/phải 좌/우"
)
_TURNS = _pairs("cw/ccw clockwise/counterclockwise clockwise/anticlockwise")
_HEIGHT_STEMS = _pairs("north/south oben/unten arriba/abajo superior/inferior верх/ниж 上/下")
_HEIGHT_WORDS = _pairs("up/down top/bottom upper/lower high/low above/below haut/bas")

_HAS_SIDE = re.compile(r"\b(?:left|right|[lr]\b)|[左右]")
_NAMES_A_SIDE = re.compile(
    r"\b(?:turn|keep|go|arrow|hand|lane)?(?:left|right)(?:wards?|turn|arrow|hand|lane|foot)?\b"
    r"|clockwise\b|[左右]"
)
_INITIALLED = re.compile(r"\b[lr](?:[hf]|hand|foot|arm|leg|eye|ear|shoe|arrow|turn)\b")
_NAMES_A_DIRECTION = re.compile(r"\b(?:up|down)(?:wards?)?\b")
_CORNER = re.compile(r"\b(?:[tbul][lr]|[lr][tb])\b|(?:top|bottom|upper|lower)(?:left|right)")
_CHAIN = re.compile(r"(?:spine|tail|neck|back)\b")
_MIDLINE = re.compile(
    r"(?:(?:head|tail|nose|snout|beak|mouth|chin|forehead|neck|throat|withers|spine|back|chest"
    r"|thorax|abdomen|belly|pelvis|body|root|base|tip|apex|stem|top|bottom|front|rear|cent(?:er|re)"
    r"|centroid|mid(?:dle)?|of|\d+) ?)+"
)


def words_of(name: str) -> str:
    """The name in lower case with a space between words: "l eye 2" for `LEye2` and `l_eye-2`."""
    name = unicodedata.normalize("NFKC", name)
    breaks = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)"
    return " ".join(re.findall(r"[^\W_]+", re.sub(breaks, " ", name).casefold()))


def part_of(name: str) -> str:
    """A keypoint's name without its side and its numbers: "eye" for `left_eye_2`."""
    return " ".join(re.sub(r"\b(?:left|right|\d+|[a-z])\b", " ", words_of(name)).split())


def _opposites(name: str, stems: _Pairs, words: _Pairs) -> Iterator[str]:
    """Yield `name` with its sides swapped, once for each pair of opposites that occurs in it.

    `stems` count anywhere in the name, and `words` only where they stand alone.
    """
    for pairs, edge in ((stems, ""), (words, r"\b")):
        for one, other in pairs:
            if one in name or other in name:
                found = re.split(f"{edge}({max(one, other)}|{min(one, other)}){edge}", name)
                found[1::2] = [other if side == one else one for side in found[1::2]]
                if len(found) > 1:
                    yield "".join(found)


def _other_initials(name: str) -> Iterator[str]:
    """Yield `name` with one `l` or `r` swapped, where that letter starts or ends a word.

    Such a letter may be a side, as in `lsho` and `tl`.
    """
    for letter in re.finditer(r"\b[lr]|[lr]\b", name):
        yield name[: letter.start()] + ("r" if letter[0] == "l" else "l") + name[letter.end() :]


@cache
def swap_by_names(names: tuple[str, ...]) -> tuple[int, ...]:
    """The index of the keypoint that each one becomes in a mirror, as far as `names` tell.

    The result is empty if the names leave a doubt. A point without a partner stays itself, unless
    it names a side or is one of a numbered series. Its name must be one of the midline. Beside
    pairs, one other passes, since it can be in no pair.
    """
    plain = [words_of(name) for name in names]
    places = {name: index for index, name in enumerate(plain)}
    swap = []
    for index, name in enumerate(plain):
        partners = places.keys() & _opposites(name, _SIDE_STEMS, _SIDE_WORDS)
        partners = partners or places.keys() & _other_initials(name)
        if len(partners) > 1 or (not partners and _HAS_SIDE.search(name)):
            return ()
        swap.append(places[partners.pop()] if partners else index)
    if len(places) < len(names) or any(swap[other] != index for index, other in enumerate(swap)):
        return ()
    single = [name for index, name in enumerate(plain) if swap[index] == index]
    parts = [part_of(name) for name in single if not _CHAIN.match(name)]
    if "" in parts or len(set(parts)) < len(parts):
        return ()
    unknown = sum(not _MIDLINE.fullmatch(name) for name in single)
    allowed = 1 if len(single) < len(names) else 0
    return tuple(swap) if unknown <= allowed else ()


def name_heights(names: Iterable[str]) -> bool:
    """Whether some of these keypoints are named for being above or below others."""
    return any(
        _CORNER.search(name) or any(_opposites(name, _HEIGHT_STEMS, _HEIGHT_WORDS))
        for name in map(words_of, names)
    )


@cache
def sided_classes(names: tuple[str, ...], vertically: bool = False) -> tuple[str, ...]:
    """The classes whose objects a mirror would turn into something else.

    Either mirror turns a left hand into a right one. Abbreviations and other languages count only
    where the opposite class is there too.
    """
    plain = {name: words_of(name) for name in names}
    stems = list(_SIDE_STEMS)
    words = [*_SIDE_WORDS, *_TURNS]
    if vertically:
        stems += _HEIGHT_STEMS
        words += _HEIGHT_WORDS
    else:
        stems += _pairs("east/west")
    present = set(plain.values())
    return tuple(
        name
        for name, text in plain.items()
        if _NAMES_A_SIDE.search(text)
        or (vertically and _NAMES_A_DIRECTION.search(text))
        or (_INITIALLED.search(text) and not present.isdisjoint(_other_initials(text)))
        or not present.isdisjoint(_opposites(text, stems, words))
    )
