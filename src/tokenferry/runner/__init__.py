"""The built-in engine: mlx-lm behind the protocol of Ollama's MLX runner.

It is a process of its own, `python -m tokenferry.runner`, and knows nothing of the rest of the
package. This module imports nothing, so that it can be read without the `runner` extra.
"""

#: For a first try, which may be on a CPU: the next size up answers better, at half the speed and
#: more than twice the download and memory.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The commit that was tested, so that a change to the repository cannot change a first try.
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
