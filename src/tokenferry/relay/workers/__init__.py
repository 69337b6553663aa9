"""The workers that serve this relay: admitting them, their links, and their models."""
