"""What each kind of engine sends, written without any of the product's code."""

from tests.support.wires import anthropic, gemini, mlx, ollama, openai, responses
from tests.support.wires.steps import Call, End, Fields, Say, Step, Think, Wire

__all__ = ["WIRES", "Call", "End", "Fields", "Say", "Step", "Think", "Wire"]

WIRES: dict[str, type[Wire]] = {
    "openai.chat": openai.Chat,
    "openai.completions": openai.Completions,
    "openai.responses": responses.Responses,
    "ollama.chat": ollama.Chat,
    "ollama.generate": ollama.Generate,
    "anthropic.messages": anthropic.Messages,
    "anthropic.count": anthropic.Count,
    "gemini.generate": gemini.Generate,
    "gemini.count": gemini.Count,
    "mlx.newest": mlx.Newest,
    "mlx.early": mlx.Early,
}
