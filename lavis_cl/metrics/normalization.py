"""How the VQA evaluator normalises an answer. Its oddities are kept, since published scores rest on them."""

import re

ARTICLES = ("a", "an", "the")
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_MOST_FULL_STOPS = 32  # the evaluator passes a flag of this value where a count belongs
_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())} | {"none": "0"}
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# A contraction that lacks one apostrophe gets it back. The evaluator has a single one the wrong way round.
_SPELLINGS = {
    word[:place] + word[place + 1 :]: word
    for word in _CONTRACTIONS.split()
    for place, letter in enumerate(word)
    if letter == "'"
} | {"somebody'd": "somebodyd"}


def without_punctuation(answer: str) -> str:
    """A mark becomes a space. It is dropped instead if it touches a space somewhere, or if a comma parts two digits."""
    has_thousands = re.search(r"\d,\d", answer)
    dropped = {mark for mark in _MARKS if has_thousands or f"{mark} " in answer or f" {mark}" in answer}
    spaced = answer.translate({ord(mark): "" if mark in dropped else " " for mark in _MARKS})
    return re.sub(r"\.(?!\d)", "", spaced, count=_MOST_FULL_STOPS)


def with_plain_words(answer: str) -> str:
    """In lower case and without articles, with digits for the numbers up to ten and contractions spelt alike."""
    words = (_DIGITS.get(word, word) for word in answer.lower().split() if word not in ARTICLES)
    return " ".join(_SPELLINGS.get(word, word) for word in words)
