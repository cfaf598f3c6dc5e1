"""A page that shows how long each token of a text survives under some policies."""

from kvpop.eval.survival.page import LONGEST, survival_page
from kvpop.eval.survival.prompt import PromptSurvival, prompt_survival
from kvpop.eval.survival.text import token_texts

__all__ = ["LONGEST", "PromptSurvival", "prompt_survival", "survival_page", "token_texts"]
