"""A page that shows how long each token of a text survives under some policies."""

from kvpop.eval.survival.page import LONGEST, PromptSurvival, prompt_survival, survival_page, token_texts

__all__ = ["LONGEST", "PromptSurvival", "prompt_survival", "survival_page", "token_texts"]
