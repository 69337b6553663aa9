"""Engines that need a GPU or an account, each with the refusals of the real one.

Each file names its sources. Pass a name from `STANDINS` as a `ScriptedEngine`'s kind.
"""

from tests.support.standins.azure import Azure
from tests.support.standins.claude import ClaudeApi
from tests.support.standins.groq import Groq
from tests.support.standins.lm_studio import EarlyLmStudio, LmStudio
from tests.support.standins.media import Routes, StableDiffusionCpp
from tests.support.standins.mistral import Mistral
from tests.support.standins.ollama import Ollama
from tests.support.standins.openai_api import OpenAiApi
from tests.support.standins.openrouter import OpenRouter
from tests.support.standins.sglang import Sglang
from tests.support.standins.together import Together
from tests.support.standins.vllm import EarlyVllm, Vllm

STANDINS = {
    "azure": Azure,
    "claude-api": ClaudeApi,
    "groq": Groq,
    "lmstudio-0.3": EarlyLmStudio,
    "lmstudio-0.4": LmStudio,
    "mistral": Mistral,
    "ollama-0.33": Ollama,
    "openai-api": OpenAiApi,
    "openrouter": OpenRouter,
    "routes": Routes,
    "sglang": Sglang,
    "stable-diffusion.cpp": StableDiffusionCpp,
    "together": Together,
    "vllm-0.35": Vllm,
    "vllm-early": EarlyVllm,
}
