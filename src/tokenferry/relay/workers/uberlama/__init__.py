"""uberlama's workers, which only carry requests to Ollama. The relay does the rest of their job."""
