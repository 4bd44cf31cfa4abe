"""The pages of a corpus."""

from collections.abc import Iterator
from typing import NamedTuple

from agentrl_jax.data.records import Record, read_records
from agentrl_jax.errors import UsageError


class Document(NamedTuple):
    title: str
    text: str


def read_documents(paths: str) -> list[Document]:
    """Reads comma-separated files, dropping exact repeats.

    A record has `text` and maybe `title`; or `contents`, whose first line is the title; or it maps
    titles to lists of sentences, as HotpotQA's corpus does.
    """
    return list(dict.fromkeys(page for record in read_records(paths) for page in _pages(record)))


def _pages(record: Record) -> Iterator[Document]:
    fields = record.fields
    if isinstance(fields.get("text"), str):
        yield Document(str(fields.get("title") or ""), fields["text"])
    elif isinstance(fields.get("contents"), str):
        title, newline, text = fields["contents"].partition("\n")
        yield Document(title.strip('"'), text) if newline else Document("", title)
    else:
        for title, sentences in fields.items():
            if not isinstance(sentences, list) or not all(isinstance(s, str) for s in sentences):
                raise UsageError(f'{record.place}: a document needs "text" or "contents".')
            yield Document(title, "".join(sentences))
