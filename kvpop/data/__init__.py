"""Text and conversations as tokens: reading, chat templates, cutting, splitting and batching."""

from kvpop.data.batches import Batches, Span, TrainingBatch, collate
from kvpop.data.chat import render_chat
from kvpop.data.corpus import Corpus, Document
from kvpop.data.facts import with_facts
from kvpop.data.load import load_corpus
from kvpop.data.prompts import Prompt, read_prompts
from kvpop.data.readers import read_text
from kvpop.data.tables import read_records

__all__ = [
    "Batches",
    "Corpus",
    "Document",
    "Prompt",
    "Span",
    "TrainingBatch",
    "collate",
    "load_corpus",
    "read_prompts",
    "read_records",
    "read_text",
    "render_chat",
    "with_facts",
]
