"""Find a notebook's exercises, and try their checks on right and wrong answers.

An exercise is four cells: its question, the cell to fill in, the check, and the folded answer,
whose code takes the place of the cell to fill in.
"""

import re
import tomllib
from collections.abc import Iterator
from typing import NamedTuple

from course import ROOT
from nbformat import NotebookNode

BLANK, CHECK = "exercise", "exercise-check"  # cell tags
NOT_DONE, WRONG, RIGHT = "not done yet", "Not quite.", "Correct."  # a check prints one of these
WRONG_ANSWERS = ROOT / "tests" / "wrong_answers"


class Exercise(NamedTuple):
    question: NotebookNode
    blank: NotebookNode
    check: NotebookNode
    answer: str


class Trial(NamedTuple):
    """An answer followed by its check, to run after the notebook's last cell."""

    name: str
    code: str
    verdict: str

    def verify(self, printed: str) -> None:
        if verdicts(printed) != [self.verdict]:
            raise AssertionError(f"On {self.name}, expected {self.verdict!r} alone:\n{printed}")


def verdicts(printed: str) -> list[str]:
    return [verdict for verdict in (NOT_DONE, WRONG, RIGHT) if verdict in printed]


def exercises(notebook: NotebookNode) -> Iterator[Exercise]:
    for number, cell in enumerate(notebook.cells):
        if BLANK in cell.metadata.get("tags", ()):
            question, blank, check, folded = notebook.cells[number - 1 : number + 3]
            code = re.fullmatch(r"(?s)<details>.*?```python\n(.*?)```.*</details>", folded.source)
            if not code or CHECK not in check.metadata.get("tags", ()):
                raise ValueError(f"Cell {number} needs its check next, then a folded answer alone.")
            yield Exercise(question, blank, check, code[1])


def trials(notebook: NotebookNode, name: str) -> Iterator[Trial]:
    """Yield each exercise's wrong answers, which are edits of its answer, and then the answer."""
    found = [*exercises(notebook)]
    path = WRONG_ANSWERS / f"{name[:2]}.toml"
    mistakes = tomllib.loads(path.read_text(encoding="utf-8")) if found else {}
    for number, exercise in enumerate(found, start=1):
        answer, check = exercise.answer, exercise.check.source
        for count, (right, wrong) in enumerate(mistakes[str(number)], start=1):
            if right not in answer:
                raise ValueError(f"{path.name}: answer {number} no longer has {right!r}.")
            code = f"{answer.replace(right, wrong)}\n{check}"
            yield Trial(f"exercise {number}, wrong answer {count}", code, WRONG)
        yield Trial(f"exercise {number}, the folded answer", f"{answer}\n{check}", RIGHT)
