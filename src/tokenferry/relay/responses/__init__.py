"""Responses that outlive their connection."""
