"""What can be scored without looking: the commonest answer to the most similar training question.

Similarity is the cosine of TF-IDF vectors of the words, within the question's own task. In a task of over 2,000
questions, only those that share its rarest words are compared. With no shared word, the answer is the task's
commonest. For a multiple choice, the table remembers the right option's text. An evaluation has no blind figure, since
it reads no training questions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import regex
from scipy import sparse

from lavis_cl.metrics.free_form import options_of
from lavis_cl.metrics.typography import with_plain_marks

# A question is compared with about so many training questions, or the time would grow with the square of the data.
MOST_CANDIDATES = 2000
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # in these scripts, each character stands for a word
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def _words(question: str) -> tuple[str, ...]:
    return tuple(sorted(_WORD.findall(with_plain_marks(question).casefold())))


class BlindTable:
    """Of one task. Similarity is the cosine of TF-IDF vectors of words. The order of the examples changes nothing."""

    def __init__(self, examples: Iterable[tuple[str, str]]) -> None:
        """Each example is a question and its answer."""
        by_question: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self._answers: Counter[str] = Counter()
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)  # "Yes" and "yes" vote together
        self._letters: Counter[str] = Counter()
        for (question, answer), count in Counter(examples).items():
            options = options_of(question)
            if answer in options:  # a letter means nothing beside other options, so the option's text is kept
                self._letters[answer] += count
                answer = options[answer]
            by_question[_words(question)][answer.casefold()] += count
            self._answers[answer.casefold()] += count
            self._spellings[answer.casefold()][answer] += count
        questions = sorted(by_question)
        self._answers_to = [by_question[words] for words in questions]
        self._columns = {word: column for column, word in enumerate(sorted(set().union(*questions)))}

        rows = [row for row, words in enumerate(questions) for _ in words]
        columns = [self._columns[word] for words in questions for word in words]
        counts = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(questions), len(self._columns)))
        by_word = counts.tocsc()
        self._rows_with = np.split(by_word.indices, by_word.indptr[1:-1])
        self._idf = np.log((1 + len(questions)) / (1 + np.diff(by_word.indptr))) + 1
        self._vectors = sparse.csr_array(counts.multiply(self._idf))
        self._lengths = np.sqrt(self._vectors.power(2).sum(axis=1))

    def answer(self, question: str) -> str:
        """Ties go to the answer that is commoner in the task. A multiple choice is answered with a letter."""
        near = self._nearest_answers(question)
        options = {letter: text.casefold() for letter, text in options_of(question).items()} if self._letters else {}
        if options:
            return max(options, key=lambda x: (near[options[x]], self._answers[options[x]], self._letters[x]))
        spellings = self._spellings[max(sorted(near or self._answers), key=lambda x: (near[x], self._answers[x]))]
        return max(sorted(spellings), key=spellings.__getitem__)

    def _nearest_answers(self, question: str) -> Counter[str]:
        """Those to the most similar training questions, of which several may be equally so."""
        columns = [self._columns[word] for word in _words(question) if word in self._columns]
        answers: Counter[str] = Counter()
        if columns:
            vector = np.bincount(columns, minlength=len(self._idf)) * self._idf
            rows = self._candidates(columns)
            similarity = (self._vectors[rows] @ vector) / self._lengths[rows]
            for row in rows[similarity >= similarity.max() * (1 - 1e-9)]:
                answers.update(self._answers_to[row])
        return answers

    def _candidates(self, columns: list[int]) -> np.ndarray:
        """The training questions that share its rarest words."""
        found, *others = sorted((self._rows_with[column] for column in sorted(set(columns))), key=len)
        for rows in others:
            if len(rows) > MOST_CANDIDATES or len(found) > MOST_CANDIDATES:
                break
            found = np.union1d(found, rows)
        return found
