"""BM25 over the user's passages."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import regex
from pydantic import Field

from toolrl.episode import Task
from toolrl.errors import InputError
from toolrl.runtime.resources import Resources
from toolrl.settings import FilePath, Section
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import UNSPACED, placeholders, word_breaks
from toolrl.tools.base import Tool, ToolSpec, one_text

NOTHING_FOUND = "No results."
_PAIRS = regex.compile(rf"(?:{UNSPACED}\p{{M}}*){{2}}")
_PROSE = (".txt", ".md", ".rst")


def _terms(text: str) -> list[str]:
    """Words, and in scripts without spaces each character and each pair of them, as Lucene's CJK analyser does."""
    text = unicodedata.normalize("NFKC", text).lower()
    return word_breaks(text) + _PAIRS.findall(text, overlapped=True)


class Corpus(Section):
    """The passages to search."""

    shorthand = "path"

    path: FilePath
    """A data file or its URL, or a text or Markdown file or a folder of them, which is split at blank lines."""
    text: str = "text"
    """The column with a passage, or a template such as `{title}: {text}`."""

    def passages(self) -> Iterator[str]:
        path = Path(self.path)
        if path.is_dir() or (path.exists() and path.suffix in _PROSE):
            files = sorted(file for file in path.rglob("*") if file.suffix in _PROSE) if path.is_dir() else [path]
            for file in files:
                yield from read_text(file).replace("\r\n", "\n").split("\n\n")
            return
        columns = placeholders(self.text)
        for row in read_rows(self.path, columns or [self.text]):
            yield row.fill(self.text) if columns else str(row.get(self.text) or "")


class Search(ToolSpec):
    """Searches your passages with BM25."""

    is_local = True
    knows_its_writes = True

    corpus: Corpus
    k: int = Field(3, ge=1)
    """How many passages a search returns."""
    passage_words: int | None = Field(None, ge=1)
    """Show only this many words of each passage. All of it is searched."""

    async def open(self, resources: Resources) -> list[Tool]:
        import bm25s

        def words(texts: list[str]) -> list[list[str]]:
            return [[term for term in _terms(text) if term not in stopwords] for text in texts]

        stopwords = set(bm25s.stopwords.STOPWORDS_EN)
        passages = list(dict.fromkeys(filter(None, map(str.strip, self.corpus.passages()))))
        if not any(indexed := words(passages)):
            raise InputError(f"{self.corpus.path} holds no passages to search.")
        index = bm25s.BM25()
        index.index(indexed, show_progress=False)

        async def run(arguments: dict[str, Any], task: Task) -> str:
            query = [word for word in words([arguments["query"]])[0] if word in index.vocab_dict]
            if not query:
                return NOTHING_FOUND
            scores = index.get_scores(query)
            hits = scores.nonzero()[0]
            best = hits[(-scores[hits]).argsort(kind="stable")[: self.k]]
            return "\n\n".join(self._shown(passages[hit]) for hit in best) or NOTHING_FOUND

        return [Tool("search", "Search for passages.", one_text("query"), run)]

    def _shown(self, passage: str) -> str:
        return " ".join(passage.split()[: self.passage_words]) if self.passage_words else passage
