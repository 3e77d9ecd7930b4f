"""UCo-VQA's rewriting of answers, which leaves no answer to two tasks. Our reconstruction: we lack the original.

A style is what one task does to its answers: {"yes": code, "no": code, "prefix": words before any other answer}.

A model that has forgotten a task can still score on it by saying yes, if later tasks share that answer. With
`answers=disjoint`, no two tasks share one. This is our reconstruction of UCo-VQA's rewriting.

In the first task, yes and no become `000` and `001`, and red becomes `it's red`. In the second, they become `002`,
`003` and `that's red`. The style follows from the task's place in `order1`, whatever the run's order.

An answer with a wrong or missing prefix scores 0, so the zero-shot accuracy is near 0. Compositional questions belong
to no single task, so any task's style is undone before they are scored.
"""

from collections.abc import Callable, Mapping, Sequence

from lavis_cl.metrics.answers import normalize, normalize_or_keep

PREFIXES = ("it's", "that's", "there's", "here's", "this is", "we see", "looks like", "seems like", "maybe", "surely")
Styles = Mapping[str, Mapping[str, str]]


def styles_for(tasks: Sequence[str], prefixes: Sequence[str]) -> Styles:
    """Task t, counted from 0, gets 2t for yes and 2t + 1 for no, as three octal digits."""
    return {
        task: {"yes": f"{2 * index:03o}", "no": f"{2 * index + 1:03o}", "prefix": normalize(prefixes[index])}
        for index, task in enumerate(tasks)
    }


def rewrite(answer: str, style: Mapping[str, str], clean: Callable[[str], str] = normalize_or_keep) -> str:
    answer = clean(answer)
    return style[answer] if answer in ("yes", "no") else f"{style['prefix']} {answer}".strip()


def restore(answer: str, styles: Styles) -> str:
    """Undoes any task's style, for questions that belong to no single task. Other answers stay as they are."""
    normal = normalize_or_keep(answer)
    for style in sorted(styles.values(), key=lambda style: -len(style["prefix"])):
        for plain in ("yes", "no"):
            if normal == style[plain]:
                return plain
        for text in (answer, normal):
            if text.lower().startswith(f"{style['prefix']} "):
                return text[len(style["prefix"]) + 1 :]
    return answer


def without_style(answer: str, style: Mapping[str, str]) -> str | None:
    """Undoes one task's style. `None` if the answer has another style, or none, and so is wrong for that task."""
    plain = restore(answer, {"": style})
    is_in_style = plain != answer and normalize_or_keep(rewrite(plain, style)) == normalize_or_keep(answer)
    return plain if is_in_style else None
